"""Reading, writing, geometry and resampling of scans and masks."""
