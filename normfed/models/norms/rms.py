import flax.linen as nn

from normfed import linen, methods
from normfed.models.norms.base import NormMethod, Site


def rms() -> NormMethod:
    """RMS norm over all of an example."""

    def make_layer(site: Site) -> nn.Module:
        example_axes = tuple(range(1, len(site.shape)))
        return linen.RMSNorm(site.epsilon, reduction_axes=example_axes, name=site.name)

    return NormMethod(make_layer, settings=("epsilon",))


methods.register("model.norm", "rms", rms)
