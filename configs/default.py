"""A small CNN on the embedded 8x8 digits: ten clients with two classes each.

    python launch.py --config=configs/default.py --workdir=runs/a

It needs no download. `python launch.py` alone runs it with five norms.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    return experiment.default_config()
