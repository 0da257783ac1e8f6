"""Reads the summaries in this folder, and turns their curves into scores."""

from pathlib import Path
from typing import Any

import pandas as pd
from scipy import stats

HERE = Path(__file__).parent

ACCURACY, WITH_TEST_BATCHES = "test/accuracy", "test/accuracy_batch_statistics"
# Table 2 of Du et al. 2022, after 5,000 rounds.
PUBLISHED = {
    "layer": "52.02 ± 0.76",
    "group": "50.86 ± 1.08",
    "none": "49.96",
    "instance": "48.18 ± 1.17",
    "batch_fixed": "33.66",
    "batch": "33.29 ± 0.66",
}
FAST_HYBRID = "hybrid, rate 0.1"


def read(summary: str) -> pd.DataFrame:
    """Reads a summary, and names each run by its value of the swept field."""
    table = pd.read_csv(HERE / f"{summary}.csv")
    return table.assign(run=table["run"].str.split("=").str[-1])


def read_policies(suffix: str = "") -> pd.DataFrame:
    fast = read(f"hybrid_rate{suffix}").query("run == '0.1'").assign(run=FAST_HYBRID)
    return pd.concat([read(f"policies{suffix}"), fast])


def curves(table: pd.DataFrame, metric: str = ACCURACY) -> pd.DataFrame:
    """Returns a metric in percent, with a row for each round and a column for each run."""
    return 100 * table.pivot(index="round", columns="run", values=metric)


def rounds_to(percent: float, curve: pd.Series) -> str:
    reached = curve.index[curve >= percent]
    return f"{reached[0]:,}" if len(reached) else "not reached"


def smoothed(curve: pd.Series) -> pd.Series:
    """Averages five evaluations, since a single one depends on the classes of its cohort."""
    return curve.dropna().rolling(5, center=True).mean()


def score(curve: pd.Series) -> str:
    """Returns the mean and the standard deviation of the last ten evaluations."""
    last = curve.dropna().tail(10)
    return f"{last.mean():z.1f} ± {last.std():.1f}"


def paired_difference(curve: pd.Series, baseline: pd.Series) -> str:
    """Returns the score of `curve - baseline`, over the last ten evaluations that both have."""
    return "" if curve.name == baseline.name else score(curve - baseline)


def rounds_trained(curve: pd.Series) -> str:
    return f"{curve.last_valid_index():,}"


def cnn_curves() -> pd.DataFrame:
    table = read("cnn")
    runs = curves(table)[list(PUBLISHED)]
    runs["batch, test-batch statistics"] = curves(table, WITH_TEST_BATCHES)["batch"]
    return runs


def by_seed(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Returns each run's mean of ten last evaluations, with a row a seed and a column a variant."""
    scores = curves(table, metric).tail(10).mean(skipna=False)  # An unfinished run has no score.
    names = scores.index.str.extract(r"variant=(?P<variant>.*),seed=(?P<seed>\d+)")
    return scores.set_axis(pd.MultiIndex.from_frame(names)).unstack("variant")


def interval(low: float, high: float) -> str:
    return f"[{low:z.1f}, {high:z.1f}]"


def paired_lead(scores: pd.Series, baseline: pd.Series) -> str:
    """Returns the mean difference over the seeds that both have, with any 95% interval."""
    differences = (scores - baseline).dropna()
    text = f"{differences.mean():z.1f}"
    if len(differences) < 2:
        return text
    return f"{text} {interval(*stats.ttest_1samp(differences, 0).confidence_interval())}"


def over_seeds(summary: str) -> pd.DataFrame:
    """Reads a comparison's `table.csv`, and adds its scores as text, in percent."""
    table = pd.read_csv(HERE / f"{summary}.csv", keep_default_na=False, na_values=[""])
    return table.assign(score=[_score_over_seeds(row) for row in table.itertuples()])


def own_data_by_seed(summary: str) -> pd.DataFrame:
    """Returns the clients' mean accuracy, with a row for each seed and a column for each variant.

    It takes the runs and the evaluations that the comparison's table took.
    """
    runs = curves(pd.read_csv(HERE / f"{summary}_runs.csv"), "clients/accuracy_mean")
    scores = {
        row.variant: runs[row.runs.split("; ")].tail(row.evaluations).mean().rename(_seed_of)
        for row in over_seeds(summary).itertuples()
    }
    return pd.DataFrame(scores)


def _seed_of(run: str) -> str:
    return run.rpartition("seed=")[2]


def _score_over_seeds(row: Any) -> str:
    if not row.finished:
        return "diverged" if row.diverged else "unfinished"
    text = f"{100 * row.accuracy:.1f} ± {100 * row.accuracy_std:.1f}"
    return f"{text}, {row.diverged} diverged" if row.diverged else text
