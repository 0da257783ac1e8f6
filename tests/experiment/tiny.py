"""A config and a model that compile in seconds."""

import json

import flax.linen as nn

from normfed import experiment
from normfed.experiment.config import resolve

FIELDS = {
    "rounds": 4,
    "eval_every": 2,
    "checkpoint_every": 2,
    "model.name": f"{__name__}:Tiny",
    "partition.kind": "quantity",
    "partition.num_clients": 6,
    "partition.alpha": 5.0,
    "server.clients_per_round": 3,
    "client.batch_size": 32,
    "diagnostics.every": 0,
}


class Tiny(nn.Module):
    num_classes: int = 10
    width: int = 12

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.8)(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_classes)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


def config(changes=None):
    return resolve(experiment.default_config(), **FIELDS | (changes or {}))


def run(folder, changes=None, **options):
    return experiment.run(config(changes), folder, report=False, **options)


def rows(folder):
    """The metrics without their timings."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(a, b):
    assert rows(a) == rows(b)
    assert (a / "model.msgpack").read_bytes() == (b / "model.msgpack").read_bytes()
