"""The only module in the directory that ``nnunet_ext.register`` adds to ``nnUNet_extTrainer``.

nnU-Net imports it as a top-level module and unloads it again, so the classes are defined in the package.
"""

from nnunet_ext.trainers import __getattr__  # noqa: F401
