"""Streams a scan through normalization, resampling, tiles and the argmax, slab by slab on one device."""
