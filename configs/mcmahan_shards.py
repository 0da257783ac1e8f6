"""The MLP of McMahan et al. 2017 on MNIST, with two shards of the sorted data a client.

    python launch.py --config=mcmahan_shards --workdir=runs/mcmahan_shards

The paper's two tables give 664 and 831 rounds to 97%, at a learning rate that it does not state.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 1000
    config.eval_every = 1  # The paper counts the rounds until the accuracy first reaches 97%.
    config.diagnostics.every = 0

    config.data.name = "mnist"
    config.data.scaling = "unit"
    config.partition.kind = "shards"
    config.partition.num_clients = 100
    config.partition.classes_per_client = 2
    config.server.clients_per_round = 10

    config.model.name = "mlp"
    config.model.norm = "none"

    config.client.epochs = 1
    config.client.batch_size = 10
    config.client.last_batch = "short"
    config.client.learning_rate = 0.1
    return config
