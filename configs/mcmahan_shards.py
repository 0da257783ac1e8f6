"""The MLP of McMahan et al. 2017 on MNIST, with two shards of the sorted data a client.

    python launch.py --config=mcmahan_shards --workdir=runs/mcmahan_shards

The paper's two tables give 664 and 831 rounds to 97%, at a learning rate that it does not state.
"""

from ml_collections import ConfigDict

from normfed.experiment import protocols


def get_config() -> ConfigDict:
    config = protocols.mcmahan_2017("shards")
    config.rounds = 1000
    return config
