"""The scores on the clients that never trained: their table, and what it shows in words."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from normfed.metric import Metric
from normfed.report import scores
from normfed.report.scores import UNSEEN_FORMS, Lead
from normfed.report.words import describe, joined, listed, printable, score_text

_FIELD = "partition.unseen"
_MOST_NAMED = 4
_ADAPTED, _TUNED = "_adapted", "_tuned"


class _Entry(NamedTuple):
    """One row of the table: a method, as it is or adapted or tuned.

    Attributes:
      method: its name, without that of the held-out clients.
      form: the suffix of its score.
      values: its scores, with a row for each seed and a column for each choice of unseen clients.
      runs: the rows of the runs behind them.
    """

    method: str
    form: str
    values: pd.DataFrame
    runs: pd.DataFrame

    @property
    def name(self) -> str:
        return joined(self.method, self.form.removeprefix("_"))

    @property
    def mean(self) -> pd.Series:
        """For each seed that has a score in every column."""
        return self.values.mean(axis=1, skipna=False)


def table(runs: pd.DataFrame) -> pd.DataFrame:
    """As text, with a row for each method and form. It is empty if no run held out a client."""
    metric, parts = scores.headline(runs), {}

    def cell(values: pd.Series, entry: _Entry) -> str:
        if not values.count():
            return "-"
        is_partial = values.count() < entry.runs.seed.nunique()
        return metric.format(values.mean(), values.std()) + "*" * int(is_partial)

    for place, entries in _entries(runs).items():
        base, rows = _baseline(entries), {}
        for entry in entries:
            cells = {name: cell(values, entry) for name, values in entry.values.items()}
            if len(cells) > 1:
                cells["mean of these"] = cell(entry.mean, entry)
            if len(entries) > 1:
                lead = "baseline" if entry is base else _bracketed(_lead(entry, base), metric)
                cells[f"lead over {base.name}"] = lead
            rows[entry.name] = cells
        parts[place] = pd.DataFrame.from_dict(rows, orient="index", dtype=object)
    return pd.concat(parts, axis=1, sort=False).fillna("") if parts else pd.DataFrame()


def notes(runs: pd.DataFrame) -> list[str]:
    if not _entries(runs):
        return []
    text = (
        "The unseen clients never trained, and every other score leaves them out. Each is scored "
        "on one part of its examples. Adapted models have seen the other part without labels, and "
        "tuned ones with labels."
    )
    if not runs.has_global_model[runs.bound != scores.FLOOR].all():
        text += (
            " Of what the clients keep to themselves, an unseen one gets the weighted mean, or "
            "under privacy the initial values."
        )
    return [text]


def headlines(runs: pd.DataFrame) -> list[str]:
    """For each setting, which method serves a new client best that has no labels."""
    metric, lines = scores.headline(runs), []
    for place, entries in list(_entries(runs).items())[:_MOST_NAMED]:
        scored = [entry for entry in entries if entry.mean.count()]
        rivals = [e for e in scored if e.form != _TUNED and not _is_unchanged(e, entries)]
        rivals = [entry for entry in rivals if not any(entry.runs.bound)] or rivals
        text = _verdict(rivals, metric) if rivals else _why_unscored(entries, metric)
        lines.append(f"{joined(_where(entries), place and f'with {place}')}, {text}")
    return lines


def findings(runs: pd.DataFrame) -> Iterator[str]:
    """What adapting and tuning are worth, each against the same model as it is."""
    metric = scores.headline(runs)
    for place, entries in list(_entries(runs).items())[:_MOST_NAMED]:
        plain = {e.method: e for e in entries if not e.form and e.mean.count()}
        adapted, tuned = (
            [e for e in entries if e.form == form and e.method in plain and e.mean.count()]
            for form in (_ADAPTED, _TUNED)
        )
        same = [entry.method for entry in adapted if _is_unchanged(entry, entries)]
        lacking = [
            method
            for method, entry in plain.items()
            if all(other.method != method for other in adapted)
            if scores.FLOOR not in set(entry.runs.bound)
        ]
        sentences = []
        if changed := [entry for entry in adapted if entry.method not in same]:
            gains = _gains(changed, plain, metric)
            sentences.append(f"Adapting the statistics to unlabelled examples {gains}.")
        if same:
            sentences.append(
                f"Adapting leaves the score of {_some(same)} as it is: statistics follow a client "
                "only on a sure sign that its features are shifted."
            )
        if lacking:
            sentences.append(
                f"Without running statistics, {_some(lacking)} {'have' if lacking[1:] else 'has'} "
                "nothing to adapt without labels."
            )
        if tuned:
            gains = _gains(tuned, plain, metric)
            sentences.append(f"Against the model as it is, tuning on labelled examples {gains}.")
        if sentences:
            yield f"With {place}: " * bool(place) + " ".join(sentences)


def _entries(runs: pd.DataFrame) -> dict[str, list[_Entry]]:
    """By setting, apart from who was held out, the rows of the table."""
    name = scores.headline(runs).name
    # The value 0 is a client's id or else holds out nobody, which only the log tells.
    values = runs.run.map(lambda run: run.config[_FIELD].strip("0. "))
    is_logged = runs.run.map(lambda run: f"unseen/{name}" in run.metrics)
    runs = runs[values.ne("") | is_logged]
    if runs.empty:
        return {}
    named = pd.DataFrame([_names(row) for _, row in runs.iterrows()], runs.index)
    found: dict[str, list[_Entry]] = {}
    for place, there in runs.groupby(named.place, sort=False):
        columns = named.held_out[there.index].unique()
        for method, own in there.groupby(named.method, sort=False):
            for form in UNSEEN_FORMS:
                column = own[f"unseen_{name}{form}"].where(own.state == "finished")
                by_seed = column.groupby([own.seed, named.held_out[own.index]]).first().unstack()
                if not form or column.notna().any():
                    entry = _Entry(method, form, by_seed.reindex(columns=columns), own)
                    found.setdefault(place, []).append(entry)
    return found


def _names(row: pd.Series) -> dict[str, str]:
    """A run's setting and method, and its column. A swept share is a setting, and has no mean."""
    value = row.run.config[_FIELD]
    if re.fullmatch(r"0?\.\d+|[\d.]+e-\d+", value.strip()):
        share = f"{100 * float(value):g}% of the clients"
        return {"place": row.setting, "method": row.method, "held_out": share}
    details, place = (
        describe({name: each for name, each in fields.items() if name != _FIELD})
        for fields in (row.method_fields, row.setting_fields)
    )
    if row.setting or _FIELD not in row.fields:
        return {"place": row.setting and place, "method": row.method, "held_out": printable(value)}
    return {"place": "", "method": joined(row.stem, details, place), "held_out": printable(value)}


def _baseline(entries: list[_Entry]) -> _Entry:
    return next((e for e in entries if e.runs.method.eq(e.runs.baseline).any()), entries[0])


def _lead(entry: _Entry, other: _Entry) -> Lead:
    """Paired by seed, as in `scores.leads`."""
    if set(entry.runs.fingerprint) != set(other.runs.fingerprint):
        return Lead()
    return scores.interval(scores.headline(entry.runs).sign * (entry.mean - other.mean))


def _bracketed(lead: Lead, metric: Metric) -> str:
    if not lead.seeds:
        return "-"
    mean, low, high = (metric.format(value + 0.0) for value in lead[:3])
    return "+" * (lead.mean > 0) + mean + f" [{low}, {high}]" * (lead.seeds > 1)


def _is_unchanged(entry: _Entry, entries: list[_Entry]) -> bool:
    plain = next(other for other in entries if other.method == entry.method)
    return entry.form == _ADAPTED and entry.values.equals(plain.values)


def _where(entries: list[_Entry]) -> str:
    first, *others = names = list(entries[0].values.columns)
    if others:
        which = listed(names) if len(names) <= _MOST_NAMED else f"{len(names)} choices of clients"
        return f"In the mean over {which}, each held out in turn"
    if first.endswith("% of the clients"):
        return f"On the {first} that never trained"
    return f"On the unseen client{'s' * (',' in first)} {first}"


def _verdict(rivals: list[_Entry], metric: Metric) -> str:
    front, *others = sorted(rivals, key=lambda entry: -metric.sign * entry.mean.mean())
    score = score_text(metric, front.mean.mean())
    if not others:
        return f"the {metric.label} of {_title(front)} is {score}."
    leads = {_title(other): lead for other in others if (lead := _lead(front, other)).seeds}
    parts = [f"{name} by {lead.in_sentence(metric)}" for name, lead in leads.items()]
    level = [name for name, lead in leads.items() if lead.low <= 0]
    text = f"{_title(front)} has the best {metric.label} without labels, {score}."
    if level and len(level) == len(others):
        names = _some([_title(front), *level], _MOST_NAMED + 2)
        return (
            f"{names} are level without labels, as far as these seeds can tell. The best "
            f"{metric.label} is {score}, for {_title(front)}, which leads {parts[0]}."
        )
    if parts:
        text += f" It leads {_some(parts)}."
    if level:
        text += f" Its lead over {_some(level)} may be chance."
    if any(lead.seeds < 2 for lead in leads.values()):
        text += " One seed cannot tell a lead from chance: add --sweep=seed=0,1,2."
    return text


def _why_unscored(entries: list[_Entry], metric: Metric) -> str:
    lacking = [
        name for name in entries[0].values if not any(e.values[name].count() for e in entries)
    ]
    return (
        f"there is no {metric.label}{f' for {_some(lacking)}' if lacking else ''}: the runs have "
        "not finished, or it is not defined there, as AUROC is not for a single class."
    )


def _gains(entries: list[_Entry], plain: dict[str, _Entry], metric: Metric) -> str:
    return _some([f"{_lead(e, plain[e.method]).as_change(metric)} for {e.method}" for e in entries])


def _title(entry: _Entry) -> str:
    return f"adapted {entry.method}" if entry.form else entry.method


def _some(parts: list[str], most: int = _MOST_NAMED) -> str:
    rest = len(parts[most:])
    return listed(parts[:most] + [f"{rest} more in the table"] * bool(rest))
