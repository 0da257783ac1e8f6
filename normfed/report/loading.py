"""Loads the metrics and diagnostics of runs as DataFrames, for the user and for the figures."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from absl import logging

from normfed.errors import look_up
from normfed.report.words import printable
from normfed.workdir import client_scores
from normfed.workdir.diagnostics import as_frame
from normfed.workdir.files import PathLike
from normfed.workdir.runs import Run, find_runs

_ROUNDS = 50  # The figures show about this many rounds of a long run.


def load_metrics(workdir: PathLike, fields: Sequence[str] = ()) -> pd.DataFrame:
    """Returns the metrics of a run, or of all the runs below a folder.

    There is one row for each run and round. The column `run` names the run's folder. A metric that
    was not taken in a round is NaN. The last columns are the settings: `seed`, each config field
    that differs between the runs or is among `fields`, and for a comparison `variant` and `chosen`,
    which is false for the values that lost in tuning.
    """
    runs = find_runs(workdir)
    parts = [run.metrics.reset_index().assign(run=run.name) for run in runs]
    table = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    metrics = [name for name in table if name not in ("run", "round")]
    table = table[["run", "round"]].join(table[metrics].apply(pd.to_numeric))
    return table.join(_settings(runs, [fields] if isinstance(fields, str) else fields), on="run")


def load_clients(workdir: PathLike, fields: Sequence[str] = ()) -> pd.DataFrame:
    """Returns each client's scores on its own test data, after the last round of each run.

    There is one row for each `run` and `client`, which is the id as the data spells it: an integer
    if it is a whole number. `examples` counts the test examples behind the scores, and
    `train_examples` those that the client trains on. `unseen` marks those of `partition.unseen`,
    which get the global model as it is. A score that is not defined is NaN. The last columns are
    the `round`, and the settings as in `load_metrics`.

    A run that has not finished has no rows. Nor has one that an earlier release finished, until it
    trains on. A warning names such runs.
    """
    runs = find_runs(workdir)
    parts = [run.clients.assign(run=run.name) for run in runs if run.clients is not None]
    if lacking := [run.name for run in runs if run.clients is None]:
        logging.warning(
            "%d run(s) have no scores by client, such as %s. To get them, launch an unfinished run "
            "again, and an earlier release's with one more round.",
            *(len(lacking), printable(lacking[0])),
        )
    labels = ["run", *client_scores.LABELS]
    names = [metric.name for run in runs for metric in run.task_metrics if not metric.by_class]
    table = pd.concat(parts or [pd.DataFrame(columns=labels)], ignore_index=True)
    table = table.reindex(columns=list(dict.fromkeys([*labels, *names, "loss", "round"])))
    return table.join(_settings(runs, [fields] if isinstance(fields, str) else fields), on="run")


def _settings(runs: Sequence[Run], fields: Sequence[str]) -> pd.DataFrame:
    configs = pd.DataFrame([run.config for run in runs], [run.name for run in runs])
    for name in fields:
        look_up("fields", name, dict.fromkeys(configs))
    varying = configs.columns[configs.nunique(dropna=False) > 1]
    settings = configs[list(dict.fromkeys(["seed", *varying, *fields]))]
    if any(run.part for run in runs):
        variants = [run.variant for run in runs]
        chosen = [bool(run.chosen) for run in runs]
        settings = settings.assign(variant=variants, chosen=chosen)
    return settings


def load_diagnostics(workdir: PathLike) -> pd.DataFrame:
    """Returns the diagnostics of a run, or of all the runs below a folder.

    There is one row for each `run`, `round`, `layer` and `client`, and one column for each metric,
    which is NaN where it was not taken. Rows without a client describe the server.
    """
    parts = [
        table.append_column("run", pa.repeat(run.name, len(table)).dictionary_encode())
        for run in find_runs(workdir)
        for table in run.diagnostics()
    ]
    return as_frame(parts, leading_columns=["run"])


@dataclasses.dataclass(frozen=True, eq=False)
class CohortMeans:
    """A run's diagnostics, averaged over the clients of each round.

    `weight_share` and `update_share` are not averaged. Each client's share is divided by its share
    of the examples, and the smallest of these relative shares is kept.

    Attributes:
      by_round: each metric's mean over the weight layers. Its mean over the norm layers is in the
        column `norms/<metric>`.
        Its mean over the faulty clients and the layers that have it is in `faulty/<metric>`.
      by_layer: each metric's last measurement in each weight layer, in the order in which the
        model calls them. So the head comes last.
      lemma: for each weight layer, whether `scale_invariant` and `lemma_applies` always held.
      kernel_norms: for each weight layer, its `weight_norm` in the `first`, the `middle` and the
        `last` round. It is empty for a run of one round.
    """

    by_round: pd.DataFrame
    by_layer: pd.DataFrame
    lemma: pd.DataFrame
    kernel_norms: pd.DataFrame


def with_diagnostics(runs: pd.DataFrame) -> pd.DataFrame:
    """Adds the column `means`, in which what may be millions of rows is reduced for the figures."""
    return runs.assign(means=runs.run.map(cohort_means))


def cohort_means(run: Run) -> CohortMeans:
    rows = as_frame([_thin_out(run, table) for table in run.diagnostics()])
    flags = ["scale_invariant", "lemma_applies"]
    if rows.empty or "weight_norm" not in rows:
        return CohortMeans(
            pd.DataFrame(), pd.DataFrame(), pd.DataFrame(columns=flags), pd.DataFrame()
        )

    values = rows.select_dtypes("floating").astype(float)
    values = values.where(np.isfinite(values))
    round_and_layer = [rows["round"], rows["layer"]]
    for name in values.columns.intersection(["gradient_cosine", "growth_inner"]):
        # Opposite signs would cancel in the mean, and look like the zero that the lemma predicts.
        values[name] = values[name].abs()
    examples = rows["examples"].astype(float)
    share_of_examples = examples / examples.groupby(round_and_layer).transform("sum")
    shares = values.filter(["weight_share", "update_share"]).div(share_of_examples, axis=0)
    means = values.groupby(round_and_layer, sort=False).mean()
    means[shares.columns] = shares.groupby(round_and_layer, sort=False).min()

    lemma = rows[rows["weight_norm"].notna()].groupby("layer", sort=False)[flags].all()
    is_weight = means.index.get_level_values("layer").isin(lemma.index)
    weights, norms = means[is_weight], means[~is_weight].add_prefix("norms/")
    by_round = pd.concat([part.groupby("round").mean() for part in (weights, norms)], axis=1)
    if "effective_learning_rate" in weights:  # One small layer would decide an arithmetic mean.
        rates = weights["effective_learning_rate"]
        by_round["effective_learning_rate"] = rates.groupby("round").median()
    if "faulty" in rows:
        of_faulty = values.filter(regex="^upload_")[rows["faulty"].eq(True)]
        by_round = by_round.join(of_faulty.groupby(rows["round"]).mean().add_prefix("faulty/"))
    by_layer = weights.groupby("layer", sort=False).last()
    return CohortMeans(by_round, by_layer, lemma, _kernel_norms(weights["weight_norm"]))


def _kernel_norms(norms: pd.Series) -> pd.DataFrame:
    by_round = norms.unstack("layer").sort_index()
    if len(by_round) < 2:
        return pd.DataFrame()
    middle = np.searchsorted(by_round.index, by_round.index[-1] / 2)
    return by_round.iloc[[0, middle, -1]].T.set_axis(["first", "middle", "last"], axis=1)


def _thin_out(run: Run, table: pa.Table) -> pa.Table:
    """Keeps about `_ROUNDS` evenly spaced rounds, and as many of those with all diagnostics."""
    step = max(1, math.ceil(run.reached / _ROUNDS))
    every = run.config.get("diagnostics.every") or step
    rounds = table["round"].to_numpy()
    spaced = (rounds % step == 0) | (rounds % (every * math.ceil(step / every)) == 0)
    ends = np.isin(rounds, [1, run.reached // every * every, run.reached])
    return table.take(np.flatnonzero(spaced | ends))
