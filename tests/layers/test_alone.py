"""The ops and the layers work after `pip install flax jaxtyping && pip install --no-deps .`."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROGRAM = """
import sys

sys.modules.update(dict.fromkeys(sys.argv[1:]))  # Importing any of these now fails.
import flax.nnx
import jax
import numpy as np

from normfed import linen, nnx, ops

x = np.float32([[1, 2], [3, 6]])
outputs = [
    ops.batch_norm(x)[0],
    linen.BatchNorm(use_running_average=False).init_with_output(jax.random.key(0), x)[0],
    nnx.BatchNorm(2, rngs=flax.nnx.Rngs(0))(x),
]
np.testing.assert_allclose(outputs, [[[-1, -1], [1, 1]]] * 3, atol=1e-4)
"""


def brought_by(*names):
    """The distributions that pip installs for these."""
    seen, waiting = set(), [(name, "") for name in names]
    while waiting:
        name, extra = each = waiting.pop()
        if each not in seen:
            seen.add(each)
            for needed in map(Requirement, metadata.requires(name) or ()):
                if not needed.marker or needed.marker.evaluate({"extra": extra}):
                    waiting += [(needed.name, extra) for extra in ("", *needed.extras)]
    return {canonicalize_name(name) for name, _ in seen}


@pytest.mark.slow
def test_the_layers_need_only_flax_and_jaxtyping():
    allowed = brought_by("flax", "jaxtyping") | {"normfed"}
    blocked = {
        module
        for module, distributions in metadata.packages_distributions().items()
        if not allowed & set(map(canonicalize_name, distributions))
    } - sys.stdlib_module_names
    assert {"matplotlib", "ml_collections", "pandas", "sklearn", "tensorflow_datasets"} <= blocked
    command = [sys.executable, "-c", PROGRAM, *blocked]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
