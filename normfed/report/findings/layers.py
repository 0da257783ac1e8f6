"""For every method: where the clients drift apart most, and whether its weights run away."""

import collections
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from normfed.report.diagnostics import CohortMeans
from normfed.report.findings.finding import Finding
from normfed.report.grouping import SeedGroup
from normfed.report.names import listed, printable
from normfed.report.scores import Table
from normfed.workdir.runs import Run

_LEAST_DRIFT = 0.05  # in standard deviations of a layer's output
# Weights run away if their norm grows by the first factor, or by the second in the later half.
_GROWTH, _LATE_GROWTH = 10, 2
_MOST_NAMED = 6


def drift(table: Table, means: Mapping[Run, CohortMeans]) -> Iterator[Finding]:
    largest: dict[SeedGroup, tuple[str, float]] = {}
    for group in table.groups:
        frames = [means[run].by_layer for run in group.runs if run.state != "diverged"]
        shifts = _mean_over_seeds(frames).get("probe_mean_shift", pd.Series()).dropna()
        if len(shifts):
            largest[group] = printable(shifts.idxmax()), shifts.max()
    if not largest:
        return
    unit = "standard deviations of that layer's output, on a batch that all clients share"
    apart = sorted(
        (g for g in largest if largest[g][1] >= _LEAST_DRIFT), key=lambda g: -largest[g][1]
    )
    by_layer = collections.defaultdict(list)
    for group in apart[:_MOST_NAMED]:
        by_layer[largest[group][0]].append(f"{largest[group][1]:.2f} for {group.label}")
    places = [f"at the layer {layer}, by {listed(values)}" for layer, values in by_layer.items()]
    sentences = [f"The clients drift apart most {'; '.join(places)} ({unit})."] if apart else []
    if apart[_MOST_NAMED:]:
        sentences.append(f"In {len(apart) - _MOST_NAMED} more methods they drift apart less.")
    if close := [group for group in largest if group not in apart]:
        most = max(largest[group][1] for group in close)
        sentences.append(
            f"For {_names(close)} the clients stay together: no layer's output differs by more "
            f"than {most:.2f} standard deviations."
        )
    yield Finding(" ".join(sentences), "shift")


def growth(table: Table, means: Mapping[Run, CohortMeans]) -> Iterator[Finding]:
    sentences, calm = [], {}
    for group in table.groups:
        if diverged := group.runs_that_are("diverged"):
            first = min(run.status["round"] for run in diverged)
            count = f" in {len(diverged)} of {len(group.runs)} seeds" * (len(group.runs) > 1)
            sentences.append(f"{group.label} diverged{count}, from round {first}.")
            continue
        frames = [means[run].kernel_norms for run in group.runs]
        if (norms := _mean_over_seeds(frames)).empty:
            continue
        # A layer that starts near zero grows by any factor, without becoming large.
        norms["first"] = norms["first"].clip(lower=norms["first"].median() / _GROWTH)
        overall, late = norms["last"] / norms["first"], norms["last"] / norms["middle"]
        is_large = norms["last"] >= norms["first"].median()
        away = overall[(overall >= _GROWTH) | ((late >= _LATE_GROWTH) & is_large)]
        if len(away):
            layer = away.idxmax()
            sentences.append(
                f"The weights of {group.label} run away: the kernel of {printable(layer)} has "
                f"grown to {overall[layer]:.3g} times its norm in round 1, and by a factor of "
                f"{late[layer]:.3g} in the later half."
            )
        elif overall.notna().any():
            calm[group] = overall.max()
    if len(sentences) > _MOST_NAMED:
        sentences[_MOST_NAMED:] = [f"{len(sentences) - _MOST_NAMED} more do likewise."]
    if calm:
        which = f"For {_names(list(calm))} no" if sentences else "No"
        sentences.append(
            f"{which} weights run away: a kernel's norm ends at no more than "
            f"{max(calm.values()):.2f} times that of round 1."
        )
    if sentences:
        yield Finding(" ".join(sentences), "weights")


def _mean_over_seeds(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    frames = [frame for frame in frames if not frame.empty]
    return pd.concat(frames).groupby(level=0, sort=False).mean() if frames else pd.DataFrame()


def _names(groups: Sequence[SeedGroup]) -> str:
    many = len(groups) > _MOST_NAMED
    return f"{len(groups)} methods" if many else listed(group.label for group in groups)
