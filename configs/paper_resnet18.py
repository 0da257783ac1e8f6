"""The ResNet-18 of Du et al. 2022 on CIFAR-10, for 5,000 rounds.

    python launch.py --config=configs/paper_resnet18.py --workdir=runs/resnet18

TFDS downloads the data; --config.data.name=PATH reads your own copy. The paper reports 59.70%
with layer norm and 34.38% with batch norm.
"""

from ml_collections import ConfigDict

from normfed.experiment import protocols


def get_config() -> ConfigDict:
    return protocols.du_2022("resnet18")
