"""Normalization as pure functions of `jax.numpy` arrays.

The annotations give shapes as jaxtyping writes them: `*shape` is any number of axes, and `#` marks
axes that may have size 1 and broadcast.

>>> from normfed import ops
>>> y, batch = ops.batch_norm([[1.0], [3.0]])
>>> print(batch.count, batch.mean, batch.var)
[2.] [2.] [1.]
"""

from normfed.ops.activations import (
    batch_norm,
    batch_renorm,
    feature_norm,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
)
from normfed.ops.inputs import standardize
from normfed.ops.responses import filter_response_norm
from normfed.ops.squashing import dynamic_tanh
from normfed.ops.statistics import Moments, moments, pool_moments
from normfed.ops.weights import weight_standardization
from normfed.ops.whitening import patch_whitening

__all__ = [
    "Moments",
    "batch_norm",
    "batch_renorm",
    "dynamic_tanh",
    "feature_norm",
    "filter_response_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "moments",
    "patch_whitening",
    "pool_moments",
    "rms_norm",
    "standardize",
    "weight_standardization",
]
