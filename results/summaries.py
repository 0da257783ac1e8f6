"""Reads the summaries in this folder into the report's DataFrame of runs, which scores them."""

from pathlib import Path

import pandas as pd

from normfed.metric import ACCURACY as METRIC
from normfed.report import scores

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


def load(summary: str) -> pd.DataFrame:
    return pd.read_csv(HERE / f"{summary}.csv", keep_default_na=False, na_values=[""])


def read(summary: str) -> pd.DataFrame:
    """Reads a summary of one seed, and names each run by its value of the swept field."""
    table = load(summary)
    return table.assign(run=table["run"].str.split("=").str[-1])


def variants_of(table: pd.DataFrame) -> pd.Series:
    """Returns each row's variant, from the name of its run in a comparison over seeds."""
    return table["run"].str.extract("variant=(.*),", expand=False).str.replace("%20", " ")


def read_policies(suffix: str = "") -> pd.DataFrame:
    fast = read(f"hybrid_rate{suffix}").query("run == '0.1'").assign(run=FAST_HYBRID)
    return pd.concat([read(f"policies{suffix}"), fast])


def curves(table: pd.DataFrame, metric: str = ACCURACY) -> pd.DataFrame:
    """Returns a metric in percent, with a row for each round and a column for each run."""
    return 100 * table.pivot(index="round", columns="run", values=metric)


def smoothed(curve: pd.Series) -> pd.Series:
    """Averages five evaluations, since a single one depends on the classes of its clients."""
    return curve.dropna().rolling(5, center=True).mean()


def cnn_curves() -> pd.DataFrame:
    table = read("cnn")
    runs = curves(table)[list(PUBLISHED)]
    runs["batch, test-batch statistics"] = curves(table, WITH_TEST_BATCHES)["batch"]
    return runs


def tidy(table: pd.DataFrame) -> pd.DataFrame:
    """The DataFrame of a comparison's runs, from their metrics by round. Leads are over `layer`."""
    rows = []
    for name, own in table.groupby("run", sort=False):
        fields = dict(part.split("=") for part in name.replace("%20", " ").split(","))
        state = "finished" if own["round"].max() == table["round"].max() else "unfinished"
        names = {"label": fields["variant"], "method": fields["variant"], "state": state}
        measured = scores.measure(own.set_index("round"), [METRIC])
        rows.append(names | {"seed": int(fields["seed"]), "metrics": [METRIC]} | measured)
    same = {"setting": "", "fingerprint": "", "has_global_model": True, "undecided": False}
    return pd.DataFrame(rows).assign(baseline="layer", bound="", **same)


def runs_of(summary: str) -> pd.DataFrame:
    """The DataFrame of the runs that a comparison's `table.csv` names, so no lost trials."""
    names = [name for own in load(summary).runs for name in own.split("; ")]
    return tidy(load(f"{summary}_runs").set_index("run").loc[names].reset_index())


def over_seeds(summary: str) -> pd.DataFrame:
    """A comparison's `table.csv`. Where its runs' curves are kept, they are scored anew."""
    table = load(summary)
    if (HERE / f"{summary}_runs.csv").exists():
        anew = (
            scores.summarize(runs_of(summary)).loc[table.variant].filter(regex="^(accuracy|lead)")
        )
        table = table.assign(**anew.reset_index(drop=True))
    return table
