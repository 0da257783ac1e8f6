import flax.linen as nn

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod, Site


def batch_renorm() -> NormMethod:
    """Batch renormalization."""

    def make_layer(site: Site) -> nn.Module:
        return linen.BatchRenorm(
            not site.train, momentum=site.momentum, epsilon=site.epsilon, name=site.name
        )

    return NormMethod(make_layer, settings=("epsilon", "momentum"), sequences="apart")


methods.register("model.norm", "batch_renorm", batch_renorm)
