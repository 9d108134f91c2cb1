"""nnU-Net's files and users' tables, each read and checked in one place. Imports no torch."""
