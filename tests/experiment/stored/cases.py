"""Launches whose defaults have changed since commit b97209e, which wrote the folders beside this.

With that commit on the path, `python cases.py` in this folder trained two rounds of seed 0 of each.
It noted in `expected.json` what they predict, and what a third round and a second seed then give.
"""

import json
import shutil
import tempfile
from pathlib import Path

import flax.linen as nn
import numpy as np
import pandas as pd
from flax import nnx

from normfed import experiment


class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Dense(6)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_classes)(nn.relu(x))


class Signal(nnx.Module):
    """A 1-D convolutional net whose two blocks share a norm."""

    def __init__(self, num_classes, rngs):
        self.first, self.second = nnx.Conv(8, 4, 3, rngs=rngs), nnx.Conv(4, 4, 3, rngs=rngs)
        self.norm1 = self.norm2 = nnx.BatchNorm(4, epsilon=0.1, momentum=0.5, rngs=rngs)
        self.head = nnx.Linear(4, num_classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm1(self.first(x[..., 0])))
        return self.head(nnx.relu(self.norm2(self.second(x))).mean(1))


COMMON = {"eval_every": 1, "diagnostics.every": 0, "partition.num_clients": 5}
NET = {"model.name": "cases.py:Net"}
TABLE = NET | {"data.name": "patients.csv", "data.target": "ill", "data.client_feature": "site"}
PRIVATE = {"privacy.clip_norm": 0.5, "privacy.noise_multiplier": 1.0}
CASES = {
    "table": TABLE | {"data.validation_fraction": 0.2, "server.optimizer": "adam"},
    "text": {
        "data.name": "speeches.csv",
        "data.target": "text",
        "data.sequence_length": 8,
        "task.kind": "next_token",
        "partition.kind": "iid",
        "model.name": "transformer",
        "model.transformer_layers": 1,
        "model.transformer_width": 8,
        "client.optimizer": "adam",
    },
    "arrays": NET | {"data.name": "flags.npz", "statistics.policy": "hybrid"},
    "swapped": {
        "model.name": "cases.py:Signal",
        "model.replace_norms": True,
        "model.norm": "group",
    },
    "private": NET | PRIVATE | {"client.schedule": "step"},
    "private-fedbn": NET | PRIVATE | {"statistics.policy": "fedbn"},
    "private-table": TABLE | PRIVATE,
    "tuned": NET | {"data.validation_fraction": 0.1},
}
VARIANTS = {"average": {}, "frozen": {"statistics.policy": "freeze", "statistics.freeze_round": 2}}
SCORES = "train/loss", "test/loss", "privacy/epsilon"


def launch(case, folder, rounds, seeds, report=False):
    config = experiment.default_config()
    config.update_from_flattened_dict(COMMON | CASES[case] | {"rounds": rounds})
    if case == "tuned":
        tune = {"client.learning_rate": [0.01, 0.3]}
        sweep = {"seed": seeds}
        return experiment.compare(config, folder, VARIANTS, tune=tune, sweep=sweep, report=report)
    return experiment.sweep(config, folder, {"seed": seeds}, report=report)


def predict(case, folder):
    x = np.arange(2 * 64).reshape(2, 8, 8) % 256
    if "table" in case:
        x = pd.read_csv("patients.csv").head(3)
    x = {"text": ["to be"], "arrays": np.eye(5, dtype=int)[:3]}.get(case, x)
    return experiment.load(folder).predict(x).ravel()[:24].tolist()


def scores(folder):
    rows = experiment.load(folder).metrics
    return [row[name] for row in rows for name in SCORES if name in row]


def write_data():
    rng = np.random.default_rng(0)
    ill = np.arange(120) >= 60
    table = pd.DataFrame(
        {
            "patient_id": 1000 + np.arange(120) // 2,
            "site": rng.choice(["north", "south", "west"], 120),
            "age": np.where(rng.random(120) < 0.1, np.nan, rng.integers(30, 60, 120) + 10 * ill),
            "seen": 1_750_000_000 + rng.integers(0, 300, 120),
            "troponin": np.where(rng.random(120) < 0.4, "<6", rng.random(120).round(3) * 90),
            "smoker": rng.choice(["yes", "no"], 120),
            "ill": np.where(ill, "yes", "no"),
        }
    )
    table.to_csv("patients.csv", index=False)
    words = rng.choice(["to", "be", "or", "not", "that", "is"], (30, 8))
    lines = [" ".join(line) for line in words] + [
        "quick!"
    ]  # Only the test split has these letters.
    pd.DataFrame({"text": lines}).to_csv("speeches.csv", index=False)
    x = rng.integers(0, 2, (150, 5))
    np.savez("flags.npz", x_train=x, y_train=x[:, 0], client_train=np.arange(150) % 3)


def main():
    write_data()
    expected = {}
    for case in CASES:
        first, *_ = launch(case, case, 2, [0])
        for extra in [*Path(case).rglob("tensorboard"), *Path(case).rglob(".lock")]:
            shutil.rmtree(extra) if extra.is_dir() else extra.unlink()
        with tempfile.TemporaryDirectory() as scratch:
            runs = launch(case, shutil.copytree(case, Path(scratch) / case), 3, [0, 1])
            later = {run.name: scores(run) for run in runs}
        expected[case] = {"run": first.name, "predictions": predict(case, first), "later": later}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
