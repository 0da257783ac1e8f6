"""The protocol of Du et al. 2022 for their CNN, with the best method that we measured on it.

    python launch.py --config=best_cnn --config.rounds=500 --workdir=runs/best

It differs from paper_cnn in the norm, in a fixed blur before the dense layer, and in that the
server also keeps a moving average of the model. Use that one: it is scored as
test/accuracy_averaged, and saved as averaged.msgpack.

TFDS downloads the data; --config.data.name=PATH reads your own copy. docs/results.md has the
results.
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
    config.server.average_decay = 0.9

    config.model.name = "cnn"
    config.model.norm = "whitened"
    config.model.cnn_smoothing = 0.65

    config.client.epochs = 10
    config.client.batch_size = 64
    config.client.last_batch = "short"
    config.client.learning_rate = 0.01
    config.client.momentum = 0.5
    return config
