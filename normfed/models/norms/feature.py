import flax.linen as nn

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod, Site


def feature() -> NormMethod:
    """Feature norm: only the classifier's input is normalized."""

    def make_layer(site: Site) -> nn.Module:
        return linen.FeatureNorm(site.epsilon, name=site.name)

    return NormMethod(features=make_layer, settings=("epsilon",))


methods.register("model.norm", "feature", feature)
