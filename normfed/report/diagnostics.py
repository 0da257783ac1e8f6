"""Reduces a run's diagnostics, which may be millions of rows, to what the figures show."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from normfed.workdir.diagnostics import as_frame
from normfed.workdir.runs import Run

_ROUNDS = 50  # the figures show about this many rounds of a long run


class CohortMeans(NamedTuple):
    """A run's diagnostics, averaged over the clients of each round.

    `weight_share` and `update_share` are not averaged. Each client's share is divided by its share
    of the examples, and the smallest of these relative shares is kept.

    Attributes:
      by_round: each metric's mean over the weight layers. Its mean over the norm layers is in the
        column `norms/<metric>`.
      by_layer: each metric's last measurement in each weight layer.
      lemma: for each weight layer, whether `scale_invariant` and `lemma_applies` always held.
    """

    by_round: pd.DataFrame
    by_layer: pd.DataFrame
    lemma: pd.DataFrame


def cohort_means(run: Run) -> CohortMeans:
    rows = as_frame([_thin_out(run, table) for table in run.diagnostics()])
    flags = ["scale_invariant", "lemma_applies"]
    if rows.empty or "weight_norm" not in rows:
        return CohortMeans(pd.DataFrame(), pd.DataFrame(), pd.DataFrame(columns=flags))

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
    return CohortMeans(by_round, weights.groupby("layer", sort=False).last(), lemma)


def _thin_out(run: Run, table: pa.Table) -> pa.Table:
    """Keeps about `_ROUNDS` evenly spaced rounds, and as many with the costly diagnostics."""
    step = max(1, math.ceil(run.reached / _ROUNDS))
    every = run.config.get("diagnostics.every") or step
    rounds = table["round"].to_numpy()
    spaced = (rounds % step == 0) | (rounds % (every * math.ceil(step / every)) == 0)
    ends = np.isin(rounds, [1, run.reached // every * every, run.reached])
    return table.take(np.flatnonzero(spaced | ends))
