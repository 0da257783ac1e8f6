import flax.linen as nn

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod, Site


def filter_response() -> NormMethod:
    """Filter response norm, which also replaces ReLU; left out where instance norm is."""

    def make_layer(site: Site) -> nn.Module | None:
        if all(size == 1 for size in site.shape[1:-1]):  # Only the input's sign would be left.
            return None
        return linen.FilterResponseNorm(site.epsilon, site.before_relu, name=site.name)

    return NormMethod(make_layer, settings=("epsilon",), sequences="mixed", replaces_relu=True)


methods.register("model.norm", "filter_response", filter_response)
