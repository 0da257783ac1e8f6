"""Writes the files of a run by hand, so that no expected value comes from the code under test."""

import io
import json

import pandas as pd
from flax import traverse_util

from normfed.report import scores, tables
from normfed.workdir.runs import find_runs

DEFAULTS = {
    "seed": 0,
    "rounds": 4,
    "data.name": "digits",
    "model.name": "mlp",
    "model.norm": "layer",
    "partition.kind": "classes",
    "statistics.policy": "average",
}

RATE = "client.learning_rate"
TRAITS = {
    "has_global_model": True,
    "tests_with_batch_statistics": False,
    "depends_on_planned_rounds": False,
}


def write_run(
    folder,
    accuracies=(0.5,),
    fields=None,
    status="finished",
    extra=None,
    record=None,
    **fingerprints,
):
    """Writes a run with one evaluation in each round.

    `extra` holds further metrics, which are the same in every round. `record` holds further keys
    of `config.json`, such as those of `format_2`. Without it, the run has format 1.
    """
    folder.mkdir(parents=True)
    record = {
        "format_version": 1,
        "config": traverse_util.unflatten_dict(DEFAULTS | (fields or {}), sep="."),
        "fingerprints": {"data": "0123456789", "model": None} | fingerprints,
    } | (record or {})
    (folder / "config.json").write_text(json.dumps(record))
    if status:
        status = {"state": status} if isinstance(status, str) else status
        (folder / "status.json").write_text(json.dumps(status))
    if accuracies is not None:
        rows = [
            {"round": i, "test/accuracy": accuracy} | (extra or {})
            for i, accuracy in enumerate(accuracies, 1)
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_seeds(root, name, scores, fields=None, **others):
    """Writes a run for each score, with seeds from 0. `others` has further metrics by seed."""
    sources = {"validation": "validation/accuracy"}
    for seed, score in enumerate(scores):
        extra = {sources.get(k, f"test/accuracy_{k}"): v[seed] for k, v in others.items()}
        write_run(root / f"{name}{seed}", [score], (fields or {}) | {"seed": seed}, extra=extra)


def write_variant(root, name, seeds, fields, tuned=None, chosen=True, tag="", **others):
    for seed in seeds:
        values = {RATE: tuned} if tuned else {}
        folder = root / f"{name}{tuned}{tag}-{seed}"
        write_run(folder, [0.5], fields | values | {"seed": seed}, **others)
        part = {"variant": name, "position": 0, "fields": list(fields), "baseline": "a"}
        part |= {"contest": name, "candidates": {RATE: [0.1, 0.2, 0.3]} if tuned else {}}
        part |= {"values": values, "tuning_seed": 0, "chosen": chosen}
        (folder / "comparison.json").write_text(json.dumps(part))


def format_2(defaults=None, planned_rounds=4, **traits):
    return {
        "format_version": 2,
        "defaults": defaults or {},
        "planned_rounds": planned_rounds,
        "traits": TRAITS | traits,
    }


def write_diagnostics(folder, rows):
    (folder / "diagnostics").mkdir(exist_ok=True)
    flags = {"scale_invariant": False, "lemma_applies": False}
    table = pd.DataFrame([flags | row for row in rows])
    table = table.astype({name: "Int32" for name in ("client", "examples") if name in table})
    table.to_parquet(folder / "diagnostics" / f"{rows[0]['round']:08d}.parquet")


def tidy(folder, target=None, baseline=None):
    return scores.tidy(find_runs(folder), target, baseline)


def csv(folder, target=None, baseline=None):
    return pd.read_csv(io.StringIO(tables.as_csv(tidy(folder, target, baseline))))


def overview(runs):
    return next(iter(tables.comparisons(runs).values()))
