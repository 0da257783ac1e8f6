"""The VGG-11 of Du et al. 2022 on CIFAR-10, for 5,000 rounds.

    python launch.py --config=configs/paper_vgg11.py --workdir=runs/vgg11

TFDS downloads the data; --config.data.name=PATH reads your own copy. The paper reports 63.52%
with layer norm and 51.56% with batch norm.
"""

from ml_collections import ConfigDict

from normfed.experiment import protocols


def get_config() -> ConfigDict:
    return protocols.du_2022("vgg11")
