"""The CNN of Du et al. 2022 on CIFAR-10, for 5,000 rounds.

    python launch.py --config=configs/paper_cnn.py --workdir=runs/cnn

TFDS downloads the data; --config.data.name=PATH reads your own copy. The paper reports 52.02%
with layer norm and 33.29% with batch norm.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 5000
    config.eval_every = 10
    config.diagnostics.every = 50

    config.data.name = "cifar10"
    config.partition.kind = "classes"
    config.partition.num_clients = 100
    config.partition.classes_per_client = 2
    config.partition.examples_per_class = 100
    config.server.clients_per_round = 10

    config.model.name = "cnn"
    config.model.norm = "layer"

    config.client.epochs = 10
    config.client.batch_size = 64
    config.client.last_batch = "short"
    config.client.learning_rate = 0.01
    config.client.momentum = 0.5
    return config
