"""The differentiable collective of nnU-Net's losses, which 2.9 replaced."""

from torch import Tensor

from nnunet_ext.upstream import IS_NNUNET_2_9

if IS_NNUNET_2_9:
    from nnunetv2.utilities.ddp import AllReduceGrad
else:
    from nnunetv2.utilities.ddp_allgather import AllGatherGrad


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Return the sum of ``tensor`` over all DDP ranks. The backward pass sums the gradients likewise."""
    return AllReduceGrad.apply(tensor) if IS_NNUNET_2_9 else AllGatherGrad.apply(tensor).sum(0)
