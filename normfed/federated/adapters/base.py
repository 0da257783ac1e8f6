"""What the round knows of a model."""

from normfed.federated.adapters.linen import Model

__all__ = ["Model"]
