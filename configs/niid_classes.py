"""NIID-Bench (Li et al. 2022) on CIFAR-10, with two classes a client.

    python launch.py --config=niid_classes --workdir=runs/niid_classes

The paper reports 49.8%.
"""

from ml_collections import ConfigDict

from normfed.experiment import protocols


def get_config() -> ConfigDict:
    return protocols.li_2022("classes")
