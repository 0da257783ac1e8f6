"""Ways for the server to combine the clients' uploads. Each method is one file."""

from normfed.federated.aggregators.base import Aggregator, Received
from normfed.federated.aggregators.mean import mean

__all__ = ["Aggregator", "Received", "mean"]
