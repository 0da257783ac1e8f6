"""Federated rounds under pmap, for any Linen model, loss and optimizers.

`docs/own-model.md` shows a whole loop. This package knows no data set, config or file.
"""

from normfed.federated import policies
from normfed.federated.algorithm import Algorithm, Context
from normfed.federated.corrections import Correction, Drift, fedprox, scaffold
from normfed.federated.evaluation import Evaluator, Score
from normfed.federated.federation import Federation, Population, Report, State
from normfed.federated.model import Model, adapt
from normfed.federated.optimizers import client_sgd, server_optimizer

__all__ = [
    "Algorithm",
    "Context",
    "Correction",
    "Drift",
    "Evaluator",
    "Federation",
    "Model",
    "Population",
    "Report",
    "Score",
    "State",
    "adapt",
    "client_sgd",
    "fedprox",
    "policies",
    "scaffold",
    "server_optimizer",
]
