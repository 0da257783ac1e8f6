"""Keeps each finished run's scores on its unseen clients, without the values that lost in tuning.

python results/summarize_unseen.py WORKDIR OUT.csv
"""

import sys
from pathlib import Path

from normfed.report import scores
from normfed.workdir.runs import find_runs

FIELDS = ["partition.unseen", "client.learning_rate"]


def summarize(workdir: Path, out: Path) -> None:
    runs = scores.tidy(find_runs([workdir]))
    runs = runs[runs.run.map(lambda run: run.chosen is True and run.state == "finished")]
    table = runs[["seed", *(f"unseen_accuracy{form}" for form in scores.UNSEEN_FORMS)]].copy()
    table.insert(0, "variant", [run.variant for run in runs.run])
    for field in FIELDS:
        table[field] = [run.config[field] for run in runs.run]
    table.sort_values(["variant", *FIELDS, "seed"]).to_csv(out, index=False, float_format="%.4f")


if __name__ == "__main__":
    summarize(*map(Path, sys.argv[1:]))
