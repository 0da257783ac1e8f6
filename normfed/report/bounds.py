"""Says whether federating paid, and where a method stands between the floor and the ceiling."""

import pandas as pd

from normfed.metric import Metric
from normfed.report import scores
from normfed.report.clients import KEEP_THEIR_IDS
from normfed.report.grouping import effective_fields
from normfed.report.scores import CEILING, FLOOR
from normfed.report.words import listed, printable, score_text

_MOST_METHODS, _MOST_CLIENTS = 6, 6
_BOUNDS = "partition.local", "partition.centralized"


def sentences(runs: pd.DataFrame) -> list[str]:
    """A paragraph for each federated method that has a floor or a ceiling among the runs."""
    table = scores.summarize(runs)
    table = table[(table.finished > 0) & ~table.undecided]
    lines = []
    for _, row in table[table.bound == ""].iterrows():
        floor, ceiling = (_nearest(row, table[table.bound == each]) for each in (FLOOR, CEILING))
        parts = [_paid(runs, row, floor) if floor is not None else ""]
        parts.append(_standing(runs, row, floor, ceiling))
        if text := " ".join(filter(None, parts)):
            lines.append(text)
    if rest := len(lines[_MOST_METHODS:]):
        lines[_MOST_METHODS:] = [
            f"For the other {rest}, the tables show the floor and the ceiling."
        ]
    return lines


def _nearest(row: pd.Series, bounds: pd.DataFrame) -> pd.Series | None:
    """Of the bounds with the method's data, clients and setting, the one most like it."""

    def place(of: pd.Series) -> tuple[object, ...]:
        fields = effective_fields(of.run)
        clients = {n: v for n, v in fields.items() if n.startswith("partition.")}
        clients["data.validation_fraction"] = fields["data.validation_fraction"]
        alike = {n: v for n, v in (of.setting_fields | clients).items() if n not in _BOUNDS}
        return of.fingerprint, of.run.fingerprint("partition"), alike

    def differences(other: pd.Series) -> int:
        ours, theirs = effective_fields(row.run), effective_fields(other.run)
        return sum(value != theirs.get(name) for name, value in ours.items())

    fitting = [other for _, other in bounds.iterrows() if place(other) == place(row)]
    return min(fitting, key=differences, default=None)


def _paid(runs: pd.DataFrame, row: pd.Series, floor: pd.Series) -> str:
    """Counts the clients that do better on their own test data than they do alone."""
    metric = scores.headline(runs)
    ours, theirs = (_by_client(runs, each.label, metric) for each in (row, floor))
    if ours is None or theirs is None:
        return ""
    gains = (metric.sign * (ours - theirs)).dropna()
    if gains.empty:
        return ""
    seeds = gains.index.get_level_values("seed").nunique()
    # Any other partition gives each seed other clients under the same numbers.
    are_same = seeds == 1 or row.run.config["partition.kind"] in KEEP_THEIR_IDS
    counted = gains.groupby("client", sort=False).mean() if are_same else gains
    # The same score, summed in another order, may differ by its rounding.
    counted = counted.mask(counted.abs() <= 1e-6 * theirs.abs().mean(), 0)
    whom = "client" + "s" * (len(counted) > 1) + ("" if are_same else f" of {seeds} seeds")
    text = f"With {row.label}, federating paid for {(counted > 0).sum()} of {len(counted)} {whom}"
    text += f", against training alone with the norm {floor.norm}" * (floor.norm != row.norm)
    others = []
    for chosen, verbs in (counted < 0, "did better alone"), (counted == 0, "did the same"):
        if count := int(chosen.sum()):
            is_named = are_same and count <= _MOST_CLIENTS
            others.append(
                f"{listed(map(printable, chosen.index[chosen])) if is_named else count} {verbs}"
            )
    mean = scores.interval(gains.groupby("seed").mean())
    return (
        f"{'; '.join([text, *others])}. On its own test data after the last round, the average "
        f"client {mean.as_change(metric)}."
    )


def _by_client(runs: pd.DataFrame, label: str, metric: Metric) -> pd.Series | None:
    """The headline by seed and client, of the finished runs' clients that train."""
    own = runs[(runs.label == label) & (runs.state == "finished")]
    found = {}
    for seed, run in zip(own.seed, own.run, strict=True):
        if run.clients is not None and metric.name in run.clients:
            trained = run.clients[~run.clients.unseen]
            found[seed] = trained.set_index(trained.client.map(_name))[metric.name]
    return pd.concat(found, names=["seed", "client"]) if found else None


def _name(client: int | str) -> str:
    return client if isinstance(client, str) else f"client {client}"


def _standing(
    runs: pd.DataFrame, row: pd.Series, floor: pd.Series | None, ceiling: pd.Series | None
) -> str:
    """The paired leads on the test split, or without a global model on the clients' own data."""
    metric = scores.headline(runs)
    column = scores.judged_column(row)
    parts, leads = [], []
    for bound, name in (floor, "training alone"), (ceiling, "centralized training"):
        lead = scores.Lead()
        if bound is not None:
            (lead,) = scores.leads(runs, [(row.label, bound.label)], column)
        if bound is not None and lead.seeds:
            verb, margin = ("trails", -lead) if lead.mean < 0 else ("leads", lead)
            value = score_text(metric, bound[column])
            name += f" with the norm {bound.norm}" * (bound.norm != row.norm)
            parts.append(f"{verb} {name} ({value}) by {margin.in_sentence(metric)}")
            leads.append(lead.mean)
    if not parts:
        return ""
    where = "On the whole test split" if row.has_global_model else "On the clients' own test data"
    text = f"{where}, {row.label} ({score_text(metric, row[column])}) {', and '.join(parts)}."
    if leads[1:] and leads[0] > 0 > leads[1]:
        text += f" That is {leads[0] / (leads[0] - leads[1]):.0%} of the way from floor to ceiling."
    return text
