"""Ways for the server to combine the clients' uploads. Each method is one file."""

from normfed.federated.aggregators.base import Aggregator, Received

# The order of these imports is the order in which messages and `--list_fields` name the methods.
# isort: off
from normfed.federated.aggregators.mean import mean
from normfed.federated.aggregators.median import median
from normfed.federated.aggregators.trimmed_mean import trimmed_mean
from normfed.federated.aggregators.krum import krum
from normfed.federated.aggregators.geometric_median import geometric_median
from normfed.federated.aggregators.private_mean import private_mean
# isort: on

__all__ = [
    "Aggregator",
    "Received",
    "geometric_median",
    "krum",
    "mean",
    "median",
    "private_mean",
    "trimmed_mean",
]
