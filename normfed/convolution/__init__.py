"""Convolution, pooling and dense products in forms that stay fast inside a loop on CPU.

XLA's CPU back end computes a convolution's gradients up to 40 times slower inside a loop, such as
a client's local steps, than outside one (jax issue 12868). Matrix products and forward convolutions
do not slow down, so this package writes a convolution and its gradients in terms of those. The
results equal those of Flax's layers up to rounding.

Every `Conv`, in your own model too, takes the first form that fits:

1. 1x1, dilated, grouped or not 2-D, or 128 channels or more on a side of at most 8: one matrix
   product for each kernel position, which skips the padding.
2. 16 channels or more, a side of 8 or more, and stride 1: XLA's convolution, also for the input's
   gradient, and a matrix product for the kernel's.
3. Any other: one matrix product of image patches with the kernel. A few filters cannot fill the
   CPU's vector units, so each patch then gives a tile of neighbouring outputs.

A dense layer on 128 rows or more writes its transposed input to memory, so that its kernel's
gradient gets XLA's fastest product.
"""

from normfed.convolution.forms import conv_general_dilated
from normfed.convolution.pooling import max_pool_2x2

__all__ = ["conv_general_dilated", "max_pool_2x2"]
