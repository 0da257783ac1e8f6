"""The MLP of McMahan et al. 2017 on MNIST, split at random over 100 clients.

    python launch.py --config=mcmahan_iid --workdir=runs/mcmahan_iid

The paper's two tables give 87 and 92 rounds to 97%, at a learning rate that it does not state.
"""

from ml_collections import ConfigDict

from normfed.experiment import protocols


def get_config() -> ConfigDict:
    config = protocols.mcmahan_2017("iid")
    config.rounds = 150
    return config
