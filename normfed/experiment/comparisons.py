"""Compares named variants, each with the values that are best for it on the validation split."""

import math
import os
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from absl import logging
from etils import epath
from flax import nnx
from ml_collections import ConfigDict

from normfed import data
from normfed.experiment import contests, processes, runner
from normfed.experiment.config import choices_of
from normfed.experiment.contests import Contest, Values, Variants
from normfed.experiment.materials import Materials
from normfed.experiment.series import Planned, Series, select
from normfed.workdir import comparison, files


def compare(
    config: ConfigDict,
    workdir: str | os.PathLike,
    variants: Variants | None = None,
    *,
    tune: Values | None = None,
    sweep: Values | None = None,
    baseline: str | None = None,
    model: nn.Module | nnx.Module | None = None,
    dataset: data.Dataset | None = None,
    variables: Mapping[str, Any] | None = None,
    index: int | None = None,
    report: bool = True,
    callback: runner.Callback | None = None,
) -> list[epath.Path]:
    """Runs each variant, and returns the folders of the runs that the table is made from.

        compare(
            config,
            "runs/fair",
            {"group": {"model.norm": "group"}, "frozen": {"statistics.policy": "freeze"}},
            tune={"client.learning_rate": [0.01, 0.03, 0.1]},
            sweep={"seed": [0, 1, 2]},
        )

    Args:
      config: the fields that all variants share.
      workdir: gets one folder a run, and one report over all.
      variants: by each one's name, the fields that it sets, by their dotted names.
      tune: for each field, values to try on the first seed. For each variant and swept setting,
        only the combination that is best on the validation split goes on to the other seeds. A
        variant that sets a field itself, or does not use it, is not tuned over it.
      sweep: for each field, such as `seed`, values that every variant is run with.
      baseline: the variant that the report gives the others' leads over; by default the first.
      model: as in `run`.
      dataset: as in `run`.
      variables: as in `run`.
      index: does only this task, from 0, and writes no report: for job arrays. A task is one run,
        or with `tune` all the runs of one variant in one setting.
      report: whether to write `report.html`.
      callback: as in `sweep`.
    """
    series = Series(files.as_path(workdir), Materials(model, dataset, variables), callback)
    laid_out = contests.lay_out(
        series, choices_of(config), variants or {}, tune or {}, sweep or {}, baseline
    )
    if tune:
        tasks = select(laid_out, index, "task")
    else:
        by_run = [each._replace(runs=[[run]]) for each in laid_out for run in each.runs[0]]
        tasks = laid_out if index is None else select(by_run, index)
    series.check([run for each in tasks for run in _all_runs(each)])

    total = sum(len(each.runs) + len(each.runs[0]) - 1 for each in tasks)
    chosen = [run for each in tasks for run in _run_contest(series, each, total)]
    if report and index is None:
        runner.update_report(series.root)
    return [series.root / run.name for run in chosen]


def _all_runs(contest: Contest) -> list[Planned]:
    return [run for seeds in contest.runs for run in seeds]


def _run_contest(series: Series, contest: Contest, total: int) -> list[Planned]:
    """Tries every value on the first seed, then the winner on the others. Returns its runs."""

    def mark(winner: dict[str, Any] | None) -> None:
        processes.from_leader(lambda: comparison.mark_winner(series.root, contest.name, winner))

    winner, tried = contest.runs[0], 0
    if contest.candidates:
        mark(None)
        series.train([seeds[0] for seeds in contest.runs], total)
        best = processes.from_leader(lambda: _choose(series.root, contest))
        # If every value has diverged, the first stands for them in the table.
        winner, tried = winner[:1] if best is None else contest.runs[best], 1
    winner = [run._replace(part=run.part and run.part._replace(chosen=True)) for run in winner]
    mark(winner[0].part.values if winner[0].part else {})
    series.train(winner[tried:], total)
    return winner


def _choose(root: epath.Path, contest: Contest) -> int | None:
    """The position of the values that are best on validation. Of equal ones, the first wins."""
    from normfed.report import tuning  # pandas is slow to import.
    from normfed.workdir.runs import find_runs

    trials = [find_runs(root / seeds[0].name)[0] for seeds in contest.runs]
    merits = {i: run.headline.sign * tuning.validation_score(run) for i, run in enumerate(trials)}
    finite = {i: merit for i, merit in merits.items() if not math.isnan(merit)}
    prefix = f"{contest.name}: " if contest.name else ""
    if not finite:
        logging.warning("%sEvery value has diverged. Try others, such as lower rates.", prefix)
        return None
    best = max(finite, key=finite.__getitem__)
    values = ", ".join(f"{name}={trials[best].config[name]}" for name in contest.candidates)
    logging.info("%s%s is best on validation.", prefix, values)
    for warning in tuning.edge_warnings(trials[best]):
        logging.warning("%s%s", prefix, warning)
    return best
