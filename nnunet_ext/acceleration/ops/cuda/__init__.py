"""GPU implementations: layers, and the custom operators that select among cuDNN and Triton kernels."""
