"""A converter for each source of data, and one writer of nnU-Net's raw format."""
