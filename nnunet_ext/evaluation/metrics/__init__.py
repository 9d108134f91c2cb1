"""The metrics of one pair of masks, as functions of arrays."""
