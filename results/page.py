"""Rebuilds the tables and figures of the docs from the summaries in this folder.

    python results/page.py

The text between `<!-- NAME -->` and `<!-- end -->`, in each of `PAGES`, is replaced by
the table that the function NAME returns.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MultipleLocator
from scipy import stats
from tabulate import DataRow, Line, TableFormat, tabulate

from normfed.plotting.colours import NORM_COLOURS
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import styled

HERE = Path(__file__).parent
PAGES = [
    HERE.parent / "docs/results.md",
    HERE.parent / "docs/uploads.md",
    HERE.parent / "README.md",
]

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
POLICIES = [
    "average",
    "pooled",
    "recompute",
    "local",
    "fedbn",
    "sync",
    "freeze",
    "shared",
    "hybrid",
    FAST_HYBRID,
]
PARTS = {
    "layer": "layer norm",
    "batch": "batch norm",
    "conv": "batch norm after the two convolutions only",
    "dense": "batch norm after the dense layer only",
    "backward-mean": "batch norm, with no gradient through the mean",
    "backward-variance": "batch norm, with no gradient through the variance",
    "forward-mean": "batch norm, with the mean moved to the global one",
    "forward-both": "batch norm, with both moments moved to the global ones",
}
OTHER_NORMS = ["layer", "none", "feature", "fedwon", "fedws"]

# Markdown without padding, like the docs' other tables. Labels align left and numbers right.
_ROW = DataRow("| ", " | ", " |")
MARKDOWN = TableFormat(None, Line("|---|", "", "--:|", ""), None, None, _ROW, _ROW, 0, None)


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


def row_name(run: str) -> str:
    """Formats a config value as code, and any remark after a comma as text."""
    value, comma, remark = run.partition(",")
    return f"`{value}`{comma}{remark}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    header, *rows = ([text.replace("|", r"\|") for text in row] for row in [header, *rows])
    return tabulate(rows, header, MARKDOWN, stralign=None, disable_numparse=True)


def mcmahan() -> str:
    rows = []
    for name, label, published in ("iid", "IID", "87 or 92"), ("shards", "shards", "664 or 831"):
        runs = curves(read(f"mcmahan_{name}"))
        rows.append([label, published, *(rounds_to(97, runs[rate]) for rate in runs)])
    return markdown(["Partition", "Published", *(f"Rate {rate}" for rate in runs)], rows)


def niid_bench() -> str:
    rows = []
    for name, label, published in (
        ("dirichlet", "Dirichlet 0.5", "68.2 ± 0.7"),
        ("classes", "two classes a client", "49.8 ± 3.3"),
    ):
        curve = curves(read(f"niid_{name}")).squeeze()
        rows.append([label, published, f"{curve.iloc[-1]:.1f}", f"{curve.max():.1f}", score(curve)])
    return markdown(["Partition", "Published", "Last round", "Best round", "Last ten"], rows)


def cnn_curves() -> pd.DataFrame:
    table = read("cnn")
    runs = curves(table)[list(PUBLISHED)]
    runs["batch, test-batch statistics"] = curves(table, WITH_TEST_BATCHES)["batch"]
    return runs


def cnn() -> str:
    runs = cnn_curves()
    rows = []
    for name, curve in runs.items():
        figures = [rounds_trained(curve), score(curve), paired_difference(curve, runs["layer"])]
        reached = rounds_to(40, smoothed(curve))
        rows.append([row_name(name), PUBLISHED[name.split(",")[0]], *figures, reached])
    header = ["Norm", "Published", "Rounds", "normfed", "Lead over `layer`", "Rounds to 40%"]
    return markdown(header, rows)


def _scores(kind: str, table: pd.DataFrame, names: list[str]) -> str:
    """Compares the runs `names` with the first of them."""
    validation = curves(table, "validation/accuracy")
    test, own_classes = curves(table), curves(table, "clients/accuracy_mean")
    rows = []
    for name in names:
        curve = validation[name]
        figures = [
            rounds_trained(curve),
            score(curve),
            paired_difference(curve, validation[names[0]]),
        ]
        rows.append([row_name(name), *figures, score(test[name]), score(own_classes[name])])
    header = [kind, "Rounds", "Validation", f"Lead over `{names[0]}`", "Test"]
    return markdown([*header, "Test, each client's own classes"], rows)


def policies() -> str:
    return _scores("Policy", read_policies(), POLICIES)


def other_norms() -> str:
    return _scores("Norm", read("other_norms"), OTHER_NORMS)


def causes() -> str:
    table = pd.concat([read_policies("_layers"), read("other_norms_layers")])
    ends = table.groupby("run")["round"].transform("max")
    last = table[table["round"] == ends].set_index(["run", "layer"])
    rows = []
    for name in "average", "sync", "freeze", "hybrid", FAST_HYBRID, "layer", "none":
        run = last.loc[name]
        figures = [
            run[["statistics_mean_gap", "statistics_std_gap"]].max(axis=None),
            run["own_mean_shift"]["dense2"],
            run["probe_mean_shift"]["conv2"],
            run["gradient_cosine"][["conv1", "conv2", "dense1"]].abs().max(),
            run["least_weight_share"].min(),
        ]
        texts = ["" if pd.isna(x) else f"{x:.3f}" for x in figures]
        rows.append([row_name(name), f"{run['round'].max():,}", *texts])
    header = ["Statistics gap", "Own-data shift", "Probe shift", "Cosine", "Smallest share"]
    return markdown(["Run", "Round", *header], rows)


def by_seed(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Returns each run's mean of ten last evaluations, with a row a seed and a column a variant."""
    scores = curves(table, metric).tail(10).mean(skipna=False)  # An unfinished run has no score.
    names = scores.index.str.extract(r"variant=(?P<variant>.*),seed=(?P<seed>\d+)")
    return scores.set_axis(pd.MultiIndex.from_frame(names)).unstack("variant")


def _interval(low: float, high: float) -> str:
    return f"[{low:z.1f}, {high:z.1f}]"


def paired_lead(scores: pd.Series, baseline: pd.Series) -> str:
    """Returns the mean difference over the seeds that both have, with any 95% interval."""
    differences = (scores - baseline).dropna()
    text = f"{differences.mean():z.1f}"
    if len(differences) < 2:
        return text
    return f"{text} {_interval(*stats.ttest_1samp(differences, 0).confidence_interval())}"


def parts() -> str:
    table = pd.read_csv(HERE / "parts.csv")
    last, averaged = by_seed(table, ACCURACY), by_seed(table, f"{ACCURACY}_averaged")
    rows = []
    for name in (name for name in PARTS if name in last):
        row = [PARTS[name], str(last[name].count())]
        for scores in last, averaged:
            lead = "" if name == "layer" else paired_lead(scores[name], scores["layer"])
            row += [f"{scores[name].mean():.1f}", lead]
        rows.append(row)
    return markdown(["Norms", "Seeds", "Test", "Lead", "Averaged", "Lead"], rows)


def over_seeds(summary: str) -> pd.DataFrame:
    """Reads a comparison's `table.csv`, and adds its scores as text, in percent."""
    table = pd.read_csv(HERE / f"{summary}.csv", keep_default_na=False, na_values=[""])
    return table.assign(score=[_score_over_seeds(row) for row in table.itertuples()])


def _score_over_seeds(row: Any) -> str:
    if not row.finished:
        return "diverged" if row.diverged else "unfinished"
    text = f"{100 * row.accuracy:.1f} ± {100 * row.accuracy_std:.1f}"
    return f"{text}, {row.diverged} diverged" if row.diverged else text


def _by_variant(table: pd.DataFrame, field: str, text: str = "score") -> pd.DataFrame:
    wide = table.pivot(index="variant", columns=field, values=text)
    return wide.loc[table["variant"].unique()]


def private() -> str:
    table = over_seeds("uploads_private")
    table["text"] = table["score"] + table["privacy.clip_norm"].map(" ({:g})".format)
    wide = _by_variant(table, "privacy.epsilon", "text")
    header = ["Norm", *(f"Epsilon {epsilon:g}" for epsilon in wide), "No privacy"]
    wide["public"] = over_seeds("uploads_public").set_index("variant")["score"]
    return markdown(header, wide.reset_index().values.tolist())


def faulty() -> str:
    wide = _by_variant(over_seeds("uploads_faulty"), "attack.kind")
    header = ["Aggregator", "No attack", "Means flipped", "Variances times 1,000"]
    return markdown(header, wide[["none", "sign_flip", "variance"]].reset_index().values.tolist())


def compressed() -> str:
    rows = [
        [row.variant, f"{row.upload_bytes / 1e6:.1f}", row.score, _lead(row)]
        for row in over_seeds("uploads_compressed").itertuples()
    ]
    return markdown(["Upload", "MB", "Test accuracy", "Lead, with its 95% interval"], rows)


def _lead(row: Any) -> str:
    lead, low, high = 100 * row.lead, 100 * row.lead_low, 100 * row.lead_high
    return "" if pd.isna(lead) else f"{lead:z.1f} {_interval(low, high)}"


def fill(page: str) -> str:
    tables = [mcmahan, niid_bench, cnn, policies, other_norms, causes, parts]
    tables += [private, faulty, compressed]
    by_name = {table.__name__: table for table in tables}
    return re.sub(
        r"(?s)<!-- (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{by_name[found[1]]()}\n<!-- end -->",
        page,
    )


def draw(name: str, title: str, runs: pd.DataFrame, styles: dict[str, dict[str, Any]]) -> None:
    with styled():
        sheet = Sheet(1, 1, styles, (7.5, 3.8))
        axes = sheet.panel(
            f"{title}\nJPEG re-encoded CIFAR-10, one seed; means of five evaluations",
            "round",
            "test accuracy (%)",
        )
        for run, style in styles.items():
            axes.plot(smoothed(runs[run]), **style)
        axes.yaxis.set_major_locator(MultipleLocator(5))
        sheet.figure.savefig(HERE.parent / f"docs/figures/results-{name}.png")


def draw_norms() -> None:
    styles: dict[str, dict[str, Any]] = {n: {"color": NORM_COLOURS[n]} for n in PUBLISHED}
    styles["batch, test-batch statistics"] = styles["batch"] | {"linestyle": "--"}
    draw("cnn", "Six norms in the CNN of Du et al.", cnn_curves(), styles)


def draw_policies() -> None:
    # A colour stands for a norm, so the policies are told apart by their markers.
    marks = {
        "average": "",
        "recompute": "x",
        "sync": "^",
        "freeze": "o",
        "shared": "v",
        "hybrid": "s",
    }
    styles: dict[str, dict[str, Any]] = {"layer": {"color": NORM_COLOURS["layer"]}}
    for policy, mark in marks.items():
        styles[policy] = {"color": NORM_COLOURS["batch"], "marker": mark, "markevery": 3}
    styles[FAST_HYBRID] = styles["hybrid"] | {"linestyle": "--"}
    runs = curves(read_policies()).assign(layer=curves(read("other_norms"))["layer"])
    draw("policies", "Batch norm's policies, beside layer norm", runs, styles)


def draw_failure_map() -> None:
    table = over_seeds("failure_map").query("variant == 'batch'")
    table = table.set_index(["client.max_steps", "partition.classes_per_client"])
    with styled():
        sheet = Sheet(2, 2, {}, (5.0, 3.4))
        for title, column in ("the last model", "lead"), ("the averaged model", "lead_averaged"):
            lead, low, high = (100 * table[column + end].unstack() for end in ("", "_low", "_high"))
            axes = sheet.panel(
                f"Batch norm's lead over layer norm, in points\nFashion-MNIST, {title}",
                "classes a client",
                "local steps",
            )
            axes.imshow(lead, cmap="PuOr_r", vmin=-30, vmax=30, origin="lower", aspect="auto")
            axes.set_xticks(range(len(lead.columns)), lead.columns)
            axes.set_yticks(range(len(lead.index)), lead.index)
            axes.grid(False)
            for cell, value in np.ndenumerate(lead):
                axes.text(
                    *reversed(cell),
                    f"{value:+z.1f}\n{_interval(low.iat[cell], high.iat[cell])}",
                    ha="center",
                    va="center",
                    color="white" if abs(value) > 18 else "black",
                    weight="bold" if low.iat[cell] > 0 or high.iat[cell] < 0 else "normal",
                    fontsize=8,
                )
        sheet.figure.savefig(HERE.parent / "docs/figures/results-failure-map.png")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(fill(path.read_text("utf-8")), "utf-8")
    draw_norms()
    draw_policies()
    draw_failure_map()
