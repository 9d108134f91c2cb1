"""The four networks, as plain torch modules. Nothing here imports nnU-Net.

>>> network = TGUNet(NetworkSpec.default(dims=3, input_channels=1, num_classes=3))
"""

from nnunet_ext.architectures.caunetpp import CAUNetPP
from nnunet_ext.architectures.dense_bifpn import DenseBiFPN
from nnunet_ext.architectures.msfanet import MSFANet
from nnunet_ext.architectures.spec import NetworkSpec
from nnunet_ext.architectures.tgunet import TGUNet

__all__ = ["CAUNetPP", "DenseBiFPN", "MSFANet", "NetworkSpec", "TGUNet"]
