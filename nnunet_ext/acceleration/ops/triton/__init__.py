"""Triton kernels and their launchers. Triton is optional, so import these only after ``is_triton_available``.

Every tensor is contiguous, with its channels last. Offsets from the start of a tensor are 64-bit.
"""
