import flax.linen as nn

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod, Site


def instance() -> NormMethod:
    """Instance norm; left out after dense layers and on 1x1 maps, which it would erase."""

    def make_layer(site: Site) -> nn.Module | None:
        if all(size == 1 for size in site.shape[1:-1]):
            return None
        return linen.InstanceNorm(site.epsilon, name=site.name)

    return NormMethod(make_layer, settings=("epsilon",), sequences="mixed")


methods.register("model.norm", "instance", instance)
