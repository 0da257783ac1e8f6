"""An exported file gives what `predict` gives."""

import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

from normfed import data, experiment
from normfed.config import methods
from normfed.errors import InputError
from tests.experiment import tiny

RNG = np.random.default_rng(0)
Y = np.arange(60) % 2
DIGITS = data.load("digits").test.x
ALONE = """
import sys

sys.modules.update(dict.fromkeys(["normfed", "flax", "tests"]))  # Importing any of these now fails.
import jax
import numpy as np

model = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
np.save("y.npy", model.call(np.load("x.npy")))
"""


def exported(result, path, **options):
    result.export(path / "model.jax", **options)
    return jax.export.deserialize(bytearray((path / "model.jax").read_bytes()))


def assert_predicts(model, result, x, **options):
    np.testing.assert_allclose(model.call(x), result.predict(x, **options), rtol=1e-5, atol=1e-5)


def untrained(path, changes, **given):
    """A model's random weights serve as well, and no round has to be compiled."""
    changes = {"rounds": 0, "partition.kind": "iid", "evaluation.clients": 0} | changes
    return experiment.run(tiny.config(changes), path / "run", report=False, **given)


def test_the_file_takes_any_number_of_examples_on_three_platforms(original, tmp_path):
    result = experiment.load(original)
    model = exported(result, tmp_path)
    assert model.platforms == ("cpu", "cuda", "tpu")
    for count in 1, 131:
        assert_predicts(model, result, DIGITS[:count])
    with pytest.raises(InputError, match="Cannot write"):
        result.export(tmp_path)


class Signal(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(2, 8, 3, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.conv(x)))).mean(1)).squeeze()


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["group", "batch_fixed"])
def test_a_swapped_model_runs_where_normfed_cannot_be_imported(norm, tmp_path):
    x = RNG.normal([[50], [0]], [[9], [0.1]], (60, 2, 10)).astype("f4")
    np.savez(tmp_path / "data.npz", x_train=x, y_train=Y)
    changes = {"model.name": f"{__name__}:Signal", "model.replace_norms": True, "model.norm": norm}
    changes |= {"data.name": str(tmp_path / "data.npz"), "data.channel_axis": 1}
    result = untrained(tmp_path, changes | {"evaluation.batch_size": 24})
    model = exported(result, tmp_path)
    assert_predicts(model, result, x[:5])
    np.save(tmp_path / "x.npy", x)  # Under batch_fixed, its three batches must be `predict`'s.
    subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), result.predict(x), atol=1e-5)


@pytest.mark.slow
def test_images_of_any_size_are_resized(tmp_path):
    result = untrained(tmp_path, {"model.name": "small_cnn", "data.resize": 6})
    model = exported(result, tmp_path)
    for size in (8, 8), (6, 6), (4, 15):
        assert_predicts(model, result, RNG.integers(0, 256, (3, *size, 1), np.uint8))


@pytest.mark.slow
def test_the_average_and_a_clients_own_model(tmp_path):
    changes = {"server.average_decay": 0.5, "statistics.policy": "fedbn", "rounds": 2}
    result = tiny.run(tmp_path / "run", changes)
    for options in {"averaged": True}, {"client": next(iter(result.client_variables))}:
        model = exported(result, tmp_path, **options)
        assert_predicts(model, result, DIGITS[:4], **options)
        assert abs(model.call(DIGITS[:4]) - result.predict(DIGITS[:4])).max() > 1e-3


@pytest.mark.slow
def test_a_tables_regression_takes_columns_and_gives_its_own_units(tmp_path):
    rows = pd.DataFrame(
        {
            "area": np.where(np.arange(60) % 7, RNG.normal(80, 20, 60), np.nan).astype("f4"),
            "town": ["bern", "oslo", None] * 20,
            "price": RNG.normal(3e5, 5e4, 60),
        }
    )
    rows.to_csv(tmp_path / "homes.csv", index=False)
    table = {"data.name": str(tmp_path / "homes.csv"), "data.target": "price", "model.name": "mlp"}
    result = untrained(tmp_path, table)
    rows.loc[1, "town"] = "rome"
    towns = {name: (rows.town.fillna("") == name).to_numpy() for name in ("bern", "oslo", "")}
    prices = exported(result, tmp_path).call({"area": rows.area.to_numpy(), "town": towns})
    np.testing.assert_allclose(prices, result.predict(rows), rtol=1e-6)


@pytest.mark.slow
def test_a_language_model_takes_rows_of_ids(tmp_path):
    ids = RNG.integers(1, 9, (60, 7), np.int32)
    changes = {"model.name": "transformer", "model.norm": "batch"}
    changes |= {"model.transformer_layers": 1, "model.transformer_width": 8}
    result = untrained(tmp_path, changes, dataset=data.from_arrays(ids, inputs="tokens"))
    model = exported(result, tmp_path)
    for x in ids[:3, :6], ids[:1, :2]:
        assert_predicts(model, result, x)


class CallsBack(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return nn.Dense(2)(jax.pure_callback(np.sin, like, x, vmap_method="sequential"))


@pytest.mark.slow
def test_what_no_file_can_hold_is_refused(tmp_path, registry):
    def rounded():
        return methods.make("task.kind", {"task.kind": "regression"})._replace(
            fit=None, predict=lambda y: np.asarray(y).round()
        )

    methods.register("task.kind", "rounded", rounded)
    x, mlp = RNG.normal(size=(60, 2)), {"model.name": "mlp", "model.norm": "none"}
    cases = {
        "channel 1 lies so far": (mlp, data.from_arrays(x + np.array([0, 1e9]), Y)),
        "task.kind=rounded": (mlp | {"task.kind": "rounded"}, data.from_arrays(x, x[:, 0])),
        "callback": ({"model.name": f"{__name__}:CallsBack"}, data.from_arrays(x, Y)),
    }
    for i, (message, (changes, dataset)) in enumerate(cases.items()):
        with pytest.raises(InputError, match=f"cannot be exported.*{message}"):
            untrained(tmp_path / str(i), changes, dataset=dataset).export(tmp_path / "model.jax")
    assert not (tmp_path / "model.jax").exists()
