"""The CNN of Du et al. 2022 on CIFAR-10, for 5,000 rounds.

    python launch.py --config=configs/paper_cnn.py --workdir=runs/cnn

TFDS downloads the data; --config.data.name=PATH reads your own copy. The paper reports 52.02%
with layer norm and 33.29% with batch norm.
"""

from ml_collections import ConfigDict

from normfed.experiment import protocols


def get_config() -> ConfigDict:
    return protocols.du_2022("cnn")
