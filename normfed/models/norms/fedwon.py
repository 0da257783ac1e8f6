from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod


def fedwon() -> NormMethod:
    """FedWon: weight standardization without an activation norm."""
    return NormMethod(conv=linen.StandardizedConv, dense=linen.StandardizedDense, settings=())


methods.register("model.norm", "fedwon", fedwon)
