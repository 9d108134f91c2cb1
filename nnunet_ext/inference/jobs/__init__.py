"""Prediction of many scans in one call: case discovery, the pipeline, the manifest and the output directory."""
