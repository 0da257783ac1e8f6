"""The figures of docs/results.md."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MultipleLocator

from normfed.plotting.colours import palette
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import Line, styled
from results.summaries import (
    ACCURACY,
    HERE,
    PUBLISHED,
    curves,
    load,
    over_seeds,
    read,
    smoothed,
    variants_of,
)


def draw(name: str, title: str, runs: pd.DataFrame, styles: dict[str, Line], seeds: str) -> None:
    with styled():
        sheet = Sheet(1, 1, styles, (7.5, 3.8))
        axes = sheet.panel(
            f"{title}\nCIFAR-10, {seeds}; means of five evaluations",
            "round",
            "test accuracy (%)",
        )
        for run, style in styles.items():
            axes.plot(smoothed(runs[run]), **style)
        axes.yaxis.set_major_locator(MultipleLocator(5))
        sheet.figure.savefig(HERE.parent / f"docs/figures/results-{name}.png")


def draw_headline() -> None:
    table = load("headline")
    table["run"] = variants_of(table)
    means = table.groupby(["run", "round"], as_index=False).mean()
    names = {"layer": "layer", "whitened": "best_cnn", "batch": "batch"}
    lines = _with_and_without_averaging(means.replace({"whitened-smoothed": "best_cnn"}), names)
    draw("headline", "The CNN of Du et al., with two classes a client", *lines, "three seeds")


def draw_full_length() -> None:
    names = {"layer": "layer", "whitened": "best_cnn"}
    runs, styles = _with_and_without_averaging(read("full_length"), names)
    runs["layer, published after 5,000 rounds"] = float(PUBLISHED["layer"].partition(" ")[0])
    styles[runs.columns[-1]] = {"color": "grey", "linestyle": "--"}
    draw("full-length", "The protocol of Du et al. at full length", runs, styles, "one seed")


def _with_and_without_averaging(
    table: pd.DataFrame, names: dict[str, str]
) -> tuple[pd.DataFrame, dict[str, Line]]:
    """Returns curves and their styles. `names` gives the run to draw in each norm's colour."""
    runs, styles = {}, {}
    for norm, colour in palette(list(names)).items():
        name = names[norm]
        for label, suffix, line in (f"{name}, averaged", "_averaged", "-"), (name, "", ":"):
            runs[label] = curves(table, ACCURACY + suffix)[name]
            styles[label] = {"color": colour, "linestyle": line}
    return pd.DataFrame(runs), styles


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
                    f"{value:+z.1f}\n[{low.iat[cell]:z.1f}, {high.iat[cell]:z.1f}]",
                    ha="center",
                    va="center",
                    color="white" if abs(value) > 18 else "black",
                    weight="bold" if low.iat[cell] > 0 or high.iat[cell] < 0 else "normal",
                    fontsize=8,
                )
        sheet.figure.savefig(HERE.parent / "docs/figures/results-failure-map.png")
