"""What one run's curves count as in a table."""

import math

import pandas as pd

from normfed.workdir.runs import Run

MOST_EVALUATIONS = 5  # A run's score is the mean of at most this many of its last evaluations.


def curve(run: Run) -> pd.Series:
    """The run's headline metric on the test set, by round."""
    return run.metric(f"test/{run.headline.name}")


def last_evaluations(values: pd.Series) -> pd.Series:
    """Takes at most a quarter of them, so that a short run is not scored on its first rounds."""
    return values.tail(min(MOST_EVALUATIONS, math.ceil(len(values) / 4)))


def score(values: pd.Series) -> float:
    """The mean of the last of a metric's values by round."""
    return float(last_evaluations(values).mean())


def score_of(run: Run, source: str) -> float:
    """The score in one metric of `metrics.jsonl`; NaN if the last evaluation lacks it."""
    values, rounds = run.metric(source), last_evaluations(curve(run)).index
    if not len(rounds) or rounds[-1] not in values.index:
        return math.nan
    return float(values.reindex(rounds).mean())


def uploaded_bytes(run: Run) -> pd.Series:
    """The total so far, by round. It is empty if a round lacks its count, as in older runs."""
    sent = run.metric("upload/bytes")
    return sent.cumsum() if len(sent) == len(run.metrics) else sent[:0]
