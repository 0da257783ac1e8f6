import runpy
from pathlib import Path

import numpy as np


def run(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))["main"]()


def test_linen_convnet():
    moved = run("linen_convnet.py")
    assert moved["normfed"] < 1e-3  # the rounding of the shifted images themselves


def test_nnx_padded_sequences():
    assert run("nnx_padded_sequences.py") > 0.9


def test_federated_standardization():
    union = run("federated_standardization.py")
    np.testing.assert_allclose([union.mean(0), union.std(0)], [[0, 0], [1, 1]], atol=1e-5)
