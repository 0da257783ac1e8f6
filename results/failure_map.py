"""Batch norm's lead over layer norm on Fashion-MNIST, by label skew and by local steps.

results/run.sh failure_map --config.data.name=FOLDER_OR_TFDS_NAME
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 100
    config.eval_every = 10
    config.diagnostics.every = 0
    config.evaluation.clients = 0

    config.data.name = "fashion_mnist"
    config.data.validation_fraction = 0.05
    config.partition.num_clients = 100
    config.server.clients_per_round = 10
    config.server.average_decay = 0.9

    config.model.name = "cnn"
    return config


def get_comparison() -> dict[str, object]:
    return {
        "variants": {"layer": {"model.norm": "layer"}, "batch": {"model.norm": "batch"}},
        "tune": {"client.learning_rate": [0.02, 0.08, 0.32]},
        "sweep": {
            "partition.classes_per_client": [1, 2, 5, 10],
            "client.max_steps": [1, 5, 25],
            "seed": [0, 1, 2],
        },
    }
