"""Data loading and augmentation for training.

A trainer adapts nnU-Net's transforms with ``transform_config.configure_transforms``, replaces nnU-Net's loader with
``patch_loader.optimize_dataloader``, and takes its batches from a ``seeded_loader.SeededBatchIterator``.
"""
