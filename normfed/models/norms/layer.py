import flax.linen as nn

from normfed import linen, methods
from normfed.models.norms.base import NormMethod, Site


def layer() -> NormMethod:
    """Layer norm over all of an example."""

    def make_layer(site: Site) -> nn.Module:
        example_axes = tuple(range(1, len(site.shape)))
        return linen.LayerNorm(site.epsilon, reduction_axes=example_axes, name=site.name)

    return NormMethod(make_layer, settings=("epsilon",))


methods.register("model.norm", "layer", layer)
