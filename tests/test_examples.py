import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from normfed import experiment


def run(name, *arguments):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))["main"](*arguments)


def test_linen_convnet():
    moved = run("linen_convnet.py")
    assert moved["normfed"] < 1e-3  # the rounding of the shifted images themselves


def test_nnx_padded_sequences():
    assert run("nnx_padded_sequences.py") > 0.9


def test_federated_standardization():
    union = run("federated_standardization.py")
    np.testing.assert_allclose([union.mean(0), union.std(0)], [[0, 0], [1, 1]], atol=1e-5)


@pytest.mark.slow
def test_own_model(tmp_path):
    assert run("own_model.py", tmp_path) > 0.8


@pytest.mark.slow
def test_tracker(tmp_path, monkeypatch):
    mlflow = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    run("tracker.py", tmp_path)
    sent = {call.kwargs["step"]: call.args[0] for call in mlflow.log_metrics.call_args_list}
    assert list(sent) == list(range(1, 11))
    assert sent[10]["test/accuracy"] == experiment.load(tmp_path).metrics[-1]["test/accuracy"]


@pytest.mark.slow
def test_own_loop():
    assert run("own_loop.py") < 0.1  # the share of the variance that is left unexplained
