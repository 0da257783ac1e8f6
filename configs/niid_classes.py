"""NIID-Bench (Li et al. 2022) on CIFAR-10, with two classes a client.

    python launch.py --config=niid_classes --workdir=runs/niid_classes

The paper reports 49.8%.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 50
    config.eval_every = 1
    config.diagnostics.every = 0

    config.data.name = "cifar10"
    config.data.scaling = "unit"
    config.data.crop_padding = 4
    config.data.flip = True
    config.partition.kind = "classes"
    config.partition.num_clients = 10
    config.partition.classes_per_client = 2

    config.model.name = "cnn"
    config.model.norm = "none"

    config.client.epochs = 10
    config.client.batch_size = 64
    config.client.last_batch = "short"
    config.client.learning_rate = 0.01
    config.client.momentum = 0.9
    config.client.weight_decay = 1e-5
    return config
