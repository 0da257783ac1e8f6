"""Convolution and pooling in forms that stay fast inside a loop on CPU.

In a loop body XLA's CPU back end runs a convolution's gradients up to 40 times slower than outside
one (jax issue 12868). Matrix products have no such trap, so convolutions become matrix products.
Results equal the stock layers' up to rounding.
"""

from normfed.convolution.forms import conv_general_dilated
from normfed.convolution.pooling import max_pool_2x2

__all__ = ["conv_general_dilated", "max_pool_2x2"]
