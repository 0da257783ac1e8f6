"""A small CNN on MNIST, with the 539 writers of its training images as the clients.

    python launch.py --config=mnist_writers --config.data.name=FOLDER

QMNIST (Yadav and Bottou 2019) names the writers. Put MNIST's four IDX files in the folder, and
beside them qmnist-train-labels-idx2-int.gz from https://github.com/facebookresearch/qmnist. Its
qmnist-*-images and qmnist-test-labels files can take the place of MNIST's.

Other people wrote the test images, so the score is that for a new writer. LEAF's FEMNIST folder
works with this preset too. docs/results.md has the results.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 100
    config.eval_every = 10
    config.diagnostics.every = 50

    config.data.name = "./mnist"
    config.data.client_feature = "writer"
    config.partition.kind = "natural"
    config.server.clients_per_round = 10

    config.model.name = "small_cnn"
    config.model.norm = "group"

    config.client.batch_size = 16
    config.client.learning_rate = 0.02
    return config
