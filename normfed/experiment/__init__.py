"""Runs from a config: wires data, model and algorithm together, and keeps the workdir.

config = experiment.default_config()
config.model.norm = "layer"
result = experiment.run(config, "runs/layer")
"""

from normfed.adapters.swaps import replace_norms
from normfed.config.choices import default_config
from normfed.config.methods import Range, register
from normfed.errors import DivergedError
from normfed.experiment.launch import ablate, compare, run, sweep
from normfed.experiment.results import Result, load

__all__ = [
    "DivergedError",
    "Range",
    "Result",
    "ablate",
    "compare",
    "default_config",
    "load",
    "register",
    "replace_norms",
    "run",
    "sweep",
]
