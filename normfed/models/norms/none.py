from normfed.config import methods
from normfed.models.norms.base import NormMethod


def none() -> NormMethod:
    """No normalization."""
    return NormMethod(settings=())


methods.register("model.norm", "none", none)
