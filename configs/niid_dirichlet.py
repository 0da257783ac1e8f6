"""NIID-Bench (Li et al. 2022) on CIFAR-10, with labels skewed by Dirichlet(0.5).

    python launch.py --config=niid_dirichlet --workdir=runs/niid_dirichlet

The paper reports 68.2%.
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
    config.partition.kind = "dirichlet"
    config.partition.num_clients = 10
    config.partition.alpha = 0.5

    config.model.name = "cnn"
    config.model.norm = "none"

    config.client.epochs = 10
    config.client.batch_size = 64
    config.client.last_batch = "short"
    config.client.learning_rate = 0.01
    config.client.momentum = 0.9
    config.client.weight_decay = 1e-5
    return config
