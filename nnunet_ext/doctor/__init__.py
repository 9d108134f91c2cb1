"""Checks the installation, and times each trainer beside nnU-Net's."""
