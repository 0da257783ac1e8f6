import flax.linen as nn
import jax

from normfed import ops
from normfed.config import methods
from normfed.models.norms.base import NormMethod


class FixedBatchNorm(nn.Module):
    """Normalizes with the batch's own moments, in training and in testing alike."""

    epsilon: float = 1e-5
    mixes_examples = True  # The federated adapter then passes the mask of real examples.
    scale_invariant = True

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return ops.batch_norm(x, mask=mask, epsilon=self.epsilon)[0]


def batch_fixed() -> NormMethod:
    """Batch norm without scale, bias or running statistics."""
    return NormMethod(
        lambda site: FixedBatchNorm(site.epsilon, name=site.name),
        settings=("epsilon",),
        sequences="mixed",
    )


methods.register("model.norm", "batch_fixed", batch_fixed)
