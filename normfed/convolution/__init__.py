"""Convolution, pooling and dense products in forms that stay fast inside a loop on CPU.

XLA's CPU back end computes a convolution's gradients up to 40 times slower inside a loop, such as
a client's local steps, than outside one (jax issue 12868). Matrix products and forward convolutions
do not slow down, so this package writes a convolution and its gradients in terms of those. The
results equal those of Flax's layers up to rounding.
"""

from normfed.convolution.forms import conv_general_dilated
from normfed.convolution.pooling import max_pool_2x2

__all__ = ["conv_general_dilated", "max_pool_2x2"]
