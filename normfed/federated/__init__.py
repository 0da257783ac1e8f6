"""Federated rounds under pmap, for any Flax model, loss and optimizers.

A round has four stages, which `round.py` shows in order. Each client trains, and transforms what it
uploads. The server aggregates the uploads, and updates the model and its statistics.
`statistics.py` says by which routes those statistics travel.

`docs/own-model.md` shows a whole loop. This package knows no data set, config or file.
"""

from normfed.adapters.adapted import AdaptedModel as Model
from normfed.adapters.adapted import adapt
from normfed.adapters.layers import Layers
from normfed.adapters.variables import Path, Statistics, Variables
from normfed.federated import accounting, aggregators, attacks, corrections, policies, transforms
from normfed.federated.aggregators import Aggregator, Received
from normfed.federated.algorithm import Algorithm, Context
from normfed.federated.attacks import Attack
from normfed.federated.corrections import Correction, Drift, fedprox, scaffold
from normfed.federated.federation import Federation
from normfed.federated.monitoring.evaluation import Evaluator
from normfed.federated.monitoring.report import Report
from normfed.federated.optimizers import client_optimizer, server_optimizer
from normfed.federated.population import Population
from normfed.federated.roles import Roles
from normfed.federated.state import State
from normfed.federated.transforms import Sender, Transform
from normfed.federated.uploads.upload import Upload

__all__ = [
    "Aggregator",
    "Algorithm",
    "Attack",
    "Context",
    "Correction",
    "Drift",
    "Evaluator",
    "Federation",
    "Layers",
    "Model",
    "Path",
    "Population",
    "Received",
    "Report",
    "Roles",
    "Sender",
    "State",
    "Statistics",
    "Transform",
    "Upload",
    "Variables",
    "accounting",
    "adapt",
    "aggregators",
    "attacks",
    "client_optimizer",
    "corrections",
    "fedprox",
    "policies",
    "scaffold",
    "server_optimizer",
    "transforms",
]
