"""`--evaluate`: scores finished runs on other data, or on the test split of their own."""

from collections.abc import Mapping, Sequence

import pandas as pd
from absl import logging
from tabulate import tabulate

from normfed.cli import scored_data
from normfed.config.fields import Value
from normfed.errors import InputError
from normfed.experiment import results
from normfed.report import tables
from normfed.report.scores import tidy
from normfed.report.words import joined, printable
from normfed.workdir import files
from normfed.workdir.runs import find_runs


def evaluate(workdirs: Sequence[str], changes: Mapping[str, Value], out: str | None) -> str:
    """Returns a table with a row for each run, and also writes it in the folder `out`, if given."""
    if other := sorted(changes.keys() - set(scored_data.FIELDS)):
        raise InputError(
            f"--evaluate takes {other[0]} from each run. Set only what names the data to test on, "
            "such as --config.data.name=PATH."
        )
    rows = []
    runs = tidy(find_runs(workdirs))
    for run, label in zip(runs.run, map(joined, runs.label, runs.section), strict=True):
        if run.state != "finished":
            logging.warning("Leaving out %s, which is %s.", printable(run.name), run.state)
            continue
        result = results.load(run.folder)
        predictor = results.predictor_of(result)
        split = scored_data.read(predictor.settings, changes, predictor.form, predictor.fingerprint)
        row = {"method": label, "seed": run.config["seed"], "examples": len(split.y)}
        row |= results.scores_of(result, split)
        if result.averaged_variables:
            scores = predictor.evaluate(predictor.variables(result.averaged_variables), split)
            row[f"{run.headline.name}_averaged"] = scores[run.headline.name]
        rows.append(row | {"run": run.name})
    if not rows:
        raise InputError("None of these runs has finished, so there is no model to evaluate.")
    table = pd.DataFrame(rows)
    shown = table[[name for name in table if "/" not in name and name != "run"]]
    text = tabulate(shown, "keys", "plain", floatfmt=".4g", showindex=False)
    if out is None:
        return (
            f"{text}\n\nWith --workdir=FOLDER, all scores are also saved there as evaluation.csv."
        )
    path = files.as_path(out) / "evaluation.csv"
    files.write(path, tables.safe_csv(table))
    return f"{text}\n\nAll scores: {path}"
