import flax.linen as nn

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod, Site, example_axes


def rms() -> NormMethod:
    """RMS norm over all of an example, or over each step of a sequence."""

    def make_layer(site: Site) -> nn.Module:
        return linen.RMSNorm(site.epsilon, reduction_axes=example_axes(site), name=site.name)

    return NormMethod(make_layer, settings=("epsilon",), sequences="apart")


methods.register("model.norm", "rms", rms)
