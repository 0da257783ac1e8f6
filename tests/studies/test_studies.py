import json
import math

import jax
import numpy as np
import pytest
from etils import epath

from normfed import data, studies
from normfed.errors import InputError
from normfed.plotting.style import styled
from normfed.studies import (
    batch_size,
    feature_scaling,
    obliteration,
    scale_invariance,
    training,
    two_clients,
)
from tests.ops.reference import cheap_jit


@pytest.fixture(scope="module", autouse=True)
def cheap_compilation():
    """These few training steps take far less time than optimizing their programs would."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        for module, name, static in [
            (training, "initialize", ["model"]),
            (training, "sgd", ["model", "watch"]),
            (training, "correct", ["model", "batch_statistics"]),
            (scale_invariance, "effect_of_scaling", ["model"]),
            (two_clients, "layer_outputs", ["model"]),
        ]:
            patch.setattr(module, name, cheap_jit(getattr(module, name), static_argnames=static))
        yield
    jax.config.update("jax_disable_most_optimizations", before)


def present(study, numbers, folder):
    """Draws the figure from the numbers as they are saved, and returns the findings."""
    numbers = json.loads(json.dumps(numbers, allow_nan=False))
    with styled():
        study.draw(numbers).save(epath.Path(folder), "figure")
    return "\n".join(study.findings(numbers))


def test_a_study_writes_its_figure_and_numbers(tmp_path):
    text = studies.run("feature_scaling", tmp_path / "new")
    assert {path.suffix for path in (tmp_path / "new").iterdir()} == {".png", ".pdf", ".json"}
    numbers = json.loads((tmp_path / "new" / "feature_scaling.json").read_text())
    assert f"raw features: {numbers['raw']['steps']} steps" in text
    # E[x x^T] = [[50, 2.5], [2.5, 0.5]] has eigenvalues 50.1 and 0.374.
    assert numbers["raw"]["condition_number"] == pytest.approx(134, rel=0.25)
    assert numbers["standardized"]["condition_number"] == pytest.approx(1, abs=0.25)


def test_mistakes_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="feature_scaling, batch_size, scale_invariance"):
        studies.run("scaling", tmp_path / "out")
    with pytest.raises(InputError, match="Only the study two_clients"):
        studies.run("batch_size", tmp_path / "out", mnist="digits")
    with pytest.raises(InputError, match="absent"):
        studies.run("two_clients", tmp_path / "out", mnist=tmp_path / "absent.npz")
    assert not list(tmp_path.iterdir())
    flat = data.Split(np.zeros((4, 5), np.float32), np.zeros(4, np.int32))
    with pytest.raises(InputError, match="needs images"):
        two_clients.measure(data.Dataset(flat, flat, ("a",)))


def test_descent_takes_the_steps_that_theory_gives():
    # Curvatures 9 : 1, so a step at the best rate multiplies the loss by ((9 - 1) / (9 + 1))^2.
    result = feature_scaling.descend(np.diag([3.0, 1.0]), np.array([3.0, 2.0]))
    assert result["steps"] == math.ceil(math.log(1e-6) / math.log(0.64)) == 31
    assert result["path"][-1] == pytest.approx([1, 2], abs=0.01)


def test_the_noise_of_a_mean_is_one_over_root_n():
    activations = np.random.default_rng(0).normal(5, 3, (2000, 32)).astype(np.float32)
    noise = batch_size.noise(activations, [4, 100])
    assert noise["mean"] == pytest.approx([0.5, 0.1], rel=0.05)
    assert noise["deviation"][1] == pytest.approx(200**-0.5, rel=0.05)


@pytest.mark.slow
def test_batch_size(tmp_path):
    numbers = batch_size.measure(sizes=(2, 32), norms=("batch",), seeds=1, epochs=2)
    (small,), (large,) = numbers["accuracy"]["batch"]
    assert small < large and large > 0.8
    assert f"batch {100 * (small - large):+.1f}" in present(batch_size, numbers, tmp_path)


@pytest.mark.slow
def test_scale_invariance(tmp_path):
    numbers = scale_invariance.measure(norms=("none", "batch"), steps=20)
    (none, batch), ten = numbers["norms"].values(), numbers["factors"].index(10)
    # ReLU and zero biases pass a factor through to the logits.
    assert none["output_change"][ten] == pytest.approx(9, rel=1e-4)
    assert batch["output_change"][ten] < 1e-3 < 0.5 < batch["output_change_when_negated"]
    assert batch["gradient_ratio"][ten] == pytest.approx(0.1, rel=1e-2)
    run = batch["training"][numbers["starting_scales"].index(1)]
    growth = run["weight_norm"][-1] ** 2 - run["weight_norm"][0] ** 2
    assert growth == pytest.approx(run["growth_square"], rel=1e-2)
    lines = present(scale_invariance, numbers, tmp_path).splitlines()
    # The columns are the change at a = 10, 0.001 and -1, and then the gradient's ratio at a = 10.
    rows = {line.split()[0]: line.split()[1:] for line in lines}
    assert rows["norm"][:4] == ["a=10", "a=0.001", "a=-1", "a=10"]
    assert rows["none"][:2] == ["9", "0.999"]  # |a - 1|
    assert float(rows["batch"][0]) < 1e-3 and rows["batch"][3] == "0.1"


def test_two_vectors_and_imbalance_by_hand():
    assert obliteration.two_vectors(3**0.5)["degrees_from_average"] == pytest.approx([30, 60])
    measured = {
        "weight_norm": {"conv": [1, 3], "dense": [2, 1]},
        "weight_share": {"conv": [0.1, 0.9], "dense": [0.4, 0.6]},
        "update_share": {"conv": [0.25, 0.75], "dense": [0.625, 0.375]},
    }
    expected = {"norm_ratio": 3, "weight_share": 0.4, "update_share": 0.5}
    assert obliteration.imbalance(measured, np.array([10, 30])) == pytest.approx(expected)


@pytest.mark.slow
def test_obliteration_reports_what_it_measured(tmp_path):
    numbers = obliteration.measure(norms=("none",), rounds=1, seeds=1)
    (other,) = numbers["forced"]["none"]["other_client"]
    assert other[-1] < other[0]
    assert "did not arise" in present(obliteration, numbers, tmp_path)
    numbers["federated"]["none"]["weight_share"] = [[0.5]]
    assert obliteration.findings(numbers)[-1].endswith("with: none.")


def test_the_distance_between_histograms_by_hand():
    assert two_clients.distance(np.array([0.0, 4]), np.array([5.0, 1])) == 0.5


@pytest.mark.slow
def test_two_clients_coincide_only_in_the_control(tmp_path):
    numbers = two_clients.measure(steps=30, seeds=1)
    for name, result in numbers["conditions"].items():
        (before,) = result["distance"]["before"]
        assert before[0] > 0.1
        assert max(before[1:]) < 1e-4 if name == "control" else min(before[1:]) > 1e-3
    assert "Images of 8x8" in present(two_clients, numbers, tmp_path)
