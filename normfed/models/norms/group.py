import flax.linen as nn

from normfed import linen
from normfed.config import methods
from normfed.errors import InputError
from normfed.models.norms.base import NormMethod, Site, example_axes


def group() -> NormMethod:
    """Group norm."""

    def make_layer(site: Site) -> nn.Module:
        if site.shape[-1] % site.num_groups:
            raise InputError(
                f"model.num_groups={site.num_groups} does not divide the {site.shape[-1]} channels "
                f"of {site.name}. Choose a divisor, or leave it unset for the model's own groups."
            )
        return linen.GroupNorm(
            site.num_groups, reduction_axes=example_axes(site), epsilon=site.epsilon, name=site.name
        )

    return NormMethod(make_layer, settings=("epsilon", "num_groups"), sequences="apart")


methods.register("model.norm", "group", group)
