"""Ways for a client to change its upload before sending it. Each method is one file."""

from normfed.federated.transforms.base import Sender, Transform, chain
from normfed.federated.transforms.identity import identity
from normfed.federated.transforms.quantize import quantize
from normfed.federated.transforms.top_k import top_k

__all__ = ["Sender", "Transform", "chain", "identity", "quantize", "top_k"]
