"""Batch norm fails, and a remedy works: an MLP on the embedded digits, with one class a client.

    python launch.py --config=one_class

It needs no download. Each of three methods gets the learning rate that is best for it on the
validation split, and then runs over three seeds. docs/diagnostics.md has the results.
"""

from typing import Any

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 60
    config.eval_every = 4

    config.data.validation_fraction = 0.15
    config.partition.classes_per_client = 1

    config.model.name = "mlp"
    return config


def get_comparison() -> dict[str, Any]:
    """The arguments of `experiment.compare`."""
    return {
        "variants": {
            "batch": {"model.norm": "batch"},
            "frozen batch": {"model.norm": "batch", "statistics.policy": "freeze"},
            "layer": {"model.norm": "layer"},
        },
        "tune": {"client.learning_rate": [0.01, 0.03, 0.1, 0.3, 1.0]},
        "sweep": {"seed": [0, 1, 2]},
    }
