"""Whole runs of NNX models, from Python and by name."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import nnx

from normfed import data, experiment, models
from normfed.errors import InputError
from tests.experiment import tiny
from tests.federated import toy

EXAMPLE = Path(__file__).parents[2] / "examples/nnx_model.py"


class Net(nnx.Module):
    def __init__(self, num_classes=10, width: int = 12, *, rngs):
        layers = nnx.Linear(64, width, rngs=rngs), nnx.BatchNorm(width, momentum=0.8, rngs=rngs)
        self.body = nnx.Sequential(*layers, nnx.relu, nnx.Dropout(0.1, rngs=rngs))
        self.heads = nnx.Dict({"0": nnx.Linear(width, num_classes, rngs=rngs)})

    def __call__(self, x):
        return self.heads["0"](self.body(x.reshape(len(x), -1)))


def kernel(variables):
    return variables["body"]["layers"][0]["kernel"]


@pytest.mark.slow
def test_the_result_updates_the_module_which_then_scores_as_the_run_did(tmp_path):
    module, digits = Net(rngs=nnx.Rngs(3)), data.load("digits")
    start = np.array(module.body.layers[0].kernel[...])
    first = tiny.run(tmp_path, {"rounds": 0}, model=module)
    np.testing.assert_array_equal(kernel(first.variables), start)

    result = tiny.run(tmp_path, model=module)
    np.testing.assert_array_equal(module.body.layers[0].kernel[...], start)
    nnx.update(module, experiment.load(tmp_path).variables)
    module.eval()
    logits = nnx.jit(Net.__call__)(
        module, data.scale(digits.test.x, data.fit_scaling(digits.train.x))
    )
    accuracy = np.mean(logits.argmax(1) == digits.test.y)
    assert result.metrics[-1]["test/accuracy"] == pytest.approx(accuracy) and accuracy > 0.5

    with pytest.raises(InputError, match="different content in model"):
        tiny.run(tmp_path, model=module)  # It now starts from other weights.
    changes = {"rounds": 0, "initial_variables": str(tmp_path / "model.msgpack")}
    again = tiny.run(tmp_path / "again", changes, model=Net(rngs=nnx.Rngs(4)))
    toy.assert_close(again.variables, result.variables, atol=0)


def test_a_class_gets_the_seed_and_its_own_fields(registry, tmp_path):
    experiment.register("model.name", "mine", Net)
    config = tiny.config({"rounds": 0, "model.name": "mine", "model.width": 5})
    folders = experiment.sweep(config, tmp_path, {"seed": [0, 1]}, report=False)
    for seed, folder in enumerate(folders):
        expected = Net(width=5, rngs=nnx.Rngs(seed)).body.layers[0].kernel[...]
        np.testing.assert_array_equal(kernel(experiment.load(folder).variables), expected)


@pytest.mark.slow
def test_a_resumed_run_with_private_layers_equals_an_unbroken_one(tmp_path):
    changes = {"model.name": f"{__name__}:Net", "statistics.policy": "fedbn"}
    whole = tiny.run(tmp_path / "whole", changes)
    tiny.run(tmp_path / "parts", changes | {"rounds": 2})
    tiny.run(tmp_path / "parts", changes)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "parts")
    own, module = next(iter(whole.client_variables.values())), Net(rngs=nnx.Rngs(0))
    nnx.update(module, own)
    np.testing.assert_array_equal(module.body.layers[1].mean[...], own["body"]["layers"][1]["mean"])


@pytest.mark.slow
def test_the_example_is_swept_over_three_norms(tmp_path):
    config = experiment.default_config()
    config.model.name, config.model.replace_norms = f"{EXAMPLE}:Net", True
    experiment.sweep(config, tmp_path, {"model.norm": ["batch", "group", "layer"]})
    assert set(pd.read_csv(tmp_path / "table.csv").norm) == {"batch", "group", "layer"}

    # The trained weights go into a model with the same swap.
    result = experiment.load(tmp_path / "model.norm=group")
    module = runpy.run_path(str(EXAMPLE))["Net"](10, rngs=nnx.Rngs(0))
    module = experiment.replace_norms(module, models.Norm("group"), (8, 8, 1))
    nnx.update(module, result.variables)
    module.eval()
    digits = data.load("digits")
    logits = module(data.scale(digits.test.x, data.fit_scaling(digits.train.x)))
    accuracy = np.mean(logits.argmax(1) == digits.test.y)
    assert result.metrics[-1]["test/accuracy"] == pytest.approx(accuracy) and accuracy > 0.85
