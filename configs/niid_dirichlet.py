"""NIID-Bench (Li et al. 2022) on CIFAR-10, with labels skewed by Dirichlet(0.5).

    python launch.py --config=niid_dirichlet --workdir=runs/niid_dirichlet

The paper reports 68.2%.
"""

from ml_collections import ConfigDict

from normfed.experiment import protocols


def get_config() -> ConfigDict:
    return protocols.li_2022("dirichlet")
