from normfed.config import methods
from normfed.federated.transforms.base import Transform


def identity() -> Transform:
    """The client sends its upload as it is."""
    return Transform(lambda upload, state, sender: (upload, state), needs_all_statistics=False)


methods.register("compression.kind", "none", identity)
