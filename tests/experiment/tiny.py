"""A config and a model that compile in seconds."""

import contextlib
import json
from unittest import mock

import flax.linen as nn
import jax

from normfed import experiment
from normfed.config.choices import all_fields, choices_of, with_changes
from normfed.experiment import build, model, resolution
from normfed.experiment.build import Materials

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
    fields = FIELDS | (changes or {})
    if fields["partition.kind"] not in ("quantity", "dirichlet"):
        fields = fields | {"partition.alpha": None} | changes
    if fields["partition.kind"] == "natural":
        fields = fields | {"partition.num_clients": None} | changes
    return with_changes({}, {name: value for name, value in fields.items() if value is not None})


def settings(config, **given):
    """What a first launch of this config resolves to."""
    return resolution.resolve(choices_of(config), Materials(**given))


def set_up(config, **given):
    materials = Materials(**given)
    return build.set_up(resolution.resolve(choices_of(config), materials), materials)


def run(folder, changes=None, **options):
    """Runs of `Tiny` on the digits share their programs, as the seeds of a sweep do."""
    if "dataset" in options or "model" in options or "model.name" in (changes or {}):
        return experiment.run(config(changes), folder, report=False, **options)
    with shared_programs():
        return experiment.run(config(changes), folder, report=False, **options)


@contextlib.contextmanager
def shared_programs():
    with (
        mock.patch.object(build, "build_programs", _build_once),
        mock.patch.object(model, "build", _adapt_once),
    ):
        yield


_PROGRAMS, _MODELS = {}, {}


def _adapt_once(values, *arguments, adapt=model.build, **options):
    key = values["compute.dtype"], values["compute.precision"]
    if key not in _MODELS:
        _MODELS[key] = adapt(values, *arguments, **options)
    return _MODELS[key]


def _build_once(settings, data, materials, build_programs=build.build_programs):
    fields, values = all_fields(), build.compiled_values(settings)
    fixed = {name: values[name] for name in fields if not fields[name].may_change}
    key, planned_rounds = (*fixed.values(), len(jax.devices())), settings.planned_rounds
    programs = _PROGRAMS.get(key) or _PROGRAMS.get((key, planned_rounds))
    if not programs:
        programs = build_programs(settings, data, materials)
        # The evaluator and the model's fingerprint do not depend on how the model is trained.
        training = ("client.", "server.", "statistics.")
        rest = (*(v for name, v in fixed.items() if not name.startswith(training)), key[-1])
        first = _PROGRAMS.setdefault(rest, programs)
        programs = programs._replace(evaluator=first.evaluator, code=first.code)
        by_rounds = programs.traits.depends_on_planned_rounds
        _PROGRAMS[(key, planned_rounds) if by_rounds else key] = programs
    return programs


def rows(folder):
    """The metrics without their timings."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(a, b):
    assert rows(a) == rows(b)
    assert (a / "model.msgpack").read_bytes() == (b / "model.msgpack").read_bytes()
