"""Every use of nnU-Net's internals, and every difference between its releases. This module imports no torch."""

from importlib.metadata import version


def get_nnunet_version() -> str:
    """Return the version of the installed nnU-Net, such as ``"2.9.2"``, without importing it."""
    return version("nnunetv2")


IS_NNUNET_2_9 = tuple(map(int, get_nnunet_version().split(".")[:2])) >= (2, 9)
