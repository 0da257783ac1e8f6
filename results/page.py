"""Rebuilds the tables and the figure of docs/results.md from the summaries in this folder.

    python results/page.py

A table stands between `<!-- NAME -->` and `<!-- end -->`, in that page or the README.
"""

import re
from pathlib import Path

import pandas as pd

from normfed.report import _colours, _style

HERE = Path(__file__).parent
PAGES = [HERE.parent / "docs/results.md", HERE.parent / "README.md"]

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


def curves(experiment: str, metric: str = ACCURACY) -> pd.DataFrame:
    """Percent by round, with a column for each value of the swept field."""
    table = pd.read_csv(HERE / f"{experiment}.csv")
    table["run"] = table["run"].str.split("=").str[-1]
    return 100 * table.pivot(index="round", columns="run", values=metric)


def rounds_to(percent: float, curve: pd.Series) -> str:
    reached = curve.index[curve >= percent]
    return f"{reached[0]:,}" if len(reached) else f"over {curve.last_valid_index():,}"


def score(curve: pd.Series) -> str:
    """The mean and the deviation of the last ten evaluations."""
    last = curve.dropna().tail(10)
    return f"{last.mean():.1f} ± {last.std():.1f}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = "|---|" + "--:|" * (len(header) - 1)
    first, *rest = ("| " + " | ".join(row) + " |" for row in [header, *rows])
    return "\n".join([first, rule, *rest])


def mcmahan() -> str:
    rows = []
    for name, label, published in ("iid", "IID", "87 or 92"), ("shards", "shards", "664 or 831"):
        runs = curves(f"mcmahan_{name}")
        rows.append([label, published, *(rounds_to(97, runs[rate]) for rate in runs)])
    return markdown(["Partition", "Published", *(f"Rate {rate}" for rate in runs)], rows)


def niid_bench() -> str:
    rows = []
    for name, label, published in (
        ("dirichlet", "Dirichlet 0.5", "68.2 ± 0.7"),
        ("classes", "two classes a client", "49.8 ± 3.3"),
    ):
        curve = curves(f"niid_{name}").squeeze()
        rows.append([label, published, f"{curve.iloc[-1]:.1f}", f"{curve.max():.1f}", score(curve)])
    return markdown(["Partition", "Published", "Last round", "Best round", "Last ten"], rows)


def pytorch() -> str:
    means = curves("cnn").loc[110:200].mean()
    independent = {"layer": "40.8", "none": "36.2", "batch": "32.5"}
    rows = [[f"`{norm}`", theirs, f"{means[norm]:.1f}"] for norm, theirs in independent.items()]
    return markdown(["Norm", "PyTorch, two seeds", "normfed"], rows)


def cnn() -> str:
    runs = curves("cnn")
    rows = [
        [f"`{norm}`", published, score(runs[norm]), f"{runs[norm].last_valid_index():,}"]
        for norm, published in PUBLISHED.items()
    ]
    *_, (name, published, _, rounds) = rows
    other = score(curves("cnn", WITH_TEST_BATCHES)["batch"])
    rows.append([f"{name}, with test-batch statistics", published, other, rounds])
    return markdown(["Norm", "Published, 5,000 rounds", "normfed", "Rounds"], rows)


def fill(page: str) -> str:
    tables = {table.__name__: table for table in (mcmahan, niid_bench, pytorch, cnn)}
    return re.sub(
        r"(?s)<!-- (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{tables[found[1]]()}\n<!-- end -->",
        page,
    )


def draw_convergence() -> None:
    runs = curves("cnn")
    lines = {norm: (runs[norm], {"color": _colours.colour(norm)}) for norm in PUBLISHED}
    lines["batch, test-batch statistics"] = (
        curves("cnn", WITH_TEST_BATCHES)["batch"],
        {"color": _colours.colour("batch"), "linestyle": "--"},
    )
    with _style.styled():
        sheet = _style.Sheet(1, 1, {name: style for name, (_, style) in lines.items()}, (7.5, 3.8))
        axes = sheet.panel(
            "The CNN of Du et al. on JPEG re-encoded CIFAR-10\n"
            "One seed; each point is the mean of up to five evaluations",
            "round",
            "test accuracy (%)",
        )
        for curve, style in lines.values():
            axes.plot(curve.dropna().rolling(5, min_periods=1).mean(), **style)
        sheet.figure.savefig(HERE.parent / "docs/figures/results-cnn.png")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(fill(path.read_text("utf-8")), "utf-8")
    draw_convergence()
