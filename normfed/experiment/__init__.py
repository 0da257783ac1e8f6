"""Runs from a config: wires data, model and algorithm together, and keeps the workdir.

config = experiment.default_config()
config.model.norm = "layer"
result = experiment.run(config, "runs/layer")
"""

from normfed.experiment.config import default_config
from normfed.experiment.launch import compare, run, sweep
from normfed.experiment.replacement import replace_norms
from normfed.experiment.results import DivergedError, Result, load
from normfed.methods import Range, register

__all__ = [
    "DivergedError",
    "Range",
    "Result",
    "compare",
    "default_config",
    "load",
    "register",
    "replace_norms",
    "run",
    "sweep",
]
