"""Reduces a run's diagnostics, which may be millions of rows, to what the figures show."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from normfed.report._runs import Run, as_frame

_ROUNDS = 50  # about this many are kept


class Summary(NamedTuple):
    """Means over the cohort. A share is that of the client that has least, over its due.

    Attributes:
      by_round: each metric's mean over the weight layers. Metrics of the norm layers are under
        `norms/<metric>`.
      by_layer: each metric's last measurement in each weight layer.
      lemma: the weight layers' `scale_invariant` and `lemma_applies`.
    """

    by_round: pd.DataFrame
    by_layer: pd.DataFrame
    lemma: pd.DataFrame


def summarize(run: Run) -> Summary:
    rows = as_frame([_thin(run, table) for table in run.diagnostics()])
    flags = ["scale_invariant", "lemma_applies"]
    if rows.empty or "weight_norm" not in rows:
        return Summary(pd.DataFrame(), pd.DataFrame(), pd.DataFrame(columns=flags))

    values = rows.select_dtypes("floating").astype(float)
    values = values.where(np.isfinite(values))
    places = [rows["round"], rows["layer"]]
    for name in values.columns.intersection(["gradient_cosine", "growth_inner"]):
        values[name] = values[name].abs()  # or clients of either sign would pass for zero
    examples = rows["examples"].astype(float)
    due = examples / examples.groupby(places).transform("sum")
    shares = values.filter(["weight_share", "update_share"]).div(due, axis=0)
    means = values.groupby(places, sort=False).mean()
    means[shares.columns] = shares.groupby(places, sort=False).min()

    lemma = rows[rows["weight_norm"].notna()].groupby("layer", sort=False)[flags].all()
    is_weight = means.index.get_level_values("layer").isin(lemma.index)
    weights, norms = means[is_weight], means[~is_weight].add_prefix("norms/")
    by_round = pd.concat([part.groupby("round").mean() for part in (weights, norms)], axis=1)
    return Summary(by_round, weights.groupby("layer", sort=False).last(), lemma)


def _thin(run: Run, table: pa.Table) -> pa.Table:
    """Keeps evenly spaced rounds, and as many of those that took the costly diagnostics."""
    step = max(1, math.ceil(run.reached / _ROUNDS))
    every = run.config.get("diagnostics.every") or step
    rounds = table["round"].to_numpy()
    spaced = (rounds % step == 0) | (rounds % (every * math.ceil(step / every)) == 0)
    ends = np.isin(rounds, [1, run.reached // every * every, run.reached])
    return table.take(np.flatnonzero(spaced | ends))
