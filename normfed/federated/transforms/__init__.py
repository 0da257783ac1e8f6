"""Ways for a client to change its upload before sending it. Each method is one file."""

from normfed.federated.transforms.base import Sender, Transform, chain
from normfed.federated.transforms.identity import identity

__all__ = ["Sender", "Transform", "chain", "identity"]
