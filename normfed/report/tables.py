"""The tables and their notes, as text for the page and the terminal, and as CSV."""

import itertools
import math
import textwrap

import pandas as pd
from tabulate import tabulate

from normfed.metric import Metric, scored_rounds
from normfed.report import grouping, scores, unseen
from normfed.report.scores import GLOBAL, PER_CLIENT, STATES
from normfed.report.words import capitalized, field_text, listed, printable, score_text, value_text

MISSING, TRIVIAL = "-", "trivial score"
NO_GLOBAL_MODEL, INCOMPLETE, TEST_BATCH = "†", "*", "‡"
ALONE = "§"

_ROUNDS = "rounds_to_target"
_WIDEST = 140  # characters


class Bold(str):
    """The text of a winner's cell."""


def comparisons(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By their titles, tables of text with a row for each method and columns for each setting.

    One ranks the global models. Methods without one are in the next, where all methods are scored
    on the clients' own test data. Before both comes that of any clients that never trained.
    """
    table, metric, tables = scores.summarize(runs), scores.headline(runs), {}
    if len(of_unseen := unseen.table(runs)):
        tables[f"{capitalized(metric.label)} on the clients that never trained"] = of_unseen
    if len(shared := table[scores.has_test_score(table)]):
        best = scores.winners(runs)
        cells = [_global_cells(row, table, row.label in best) for _, row in shared.iterrows()]
        wide = _by_setting(shared, cells)
        for setting, trivial in shared.groupby("setting").trivial.first().dropna().items():
            wide.loc[TRIVIAL, (setting, f"test {metric.label}")] = metric.format(trivial)
        tables[f"Test {metric.label} of the global model"] = wide.fillna("")
    if not table.has_global_model.all():
        headings = {"client_mean": "clients' mean", "client_worst_tenth": "worst tenth"}
        cells = [
            {heading: _cell(row, name, metric) for name, heading in headings.items()}
            | _tuned_cells(row, table)
            for _, row in table.iterrows()
        ]
        title = f"{capitalized(metric.label)} on each client's own test data"
        tables[title] = _by_setting(table, cells)
    return tables


def details(runs: pd.DataFrame) -> pd.DataFrame:
    """Every score as text, with a row for each label. A column is whose score, and its name."""
    table, columns = scores.summarize(runs), scores.columns(runs.metrics.iloc[0])
    rows, texts = [row for _, row in table.iterrows()], {}
    for whose in GLOBAL, PER_CLIENT:
        for name, column in columns[columns.whose == whose].iterrows():
            texts[whose, column.heading] = [_cell(row, name, column.metric) for row in rows]
        if whose == GLOBAL and table.target.notna().all():
            texts[whose, f"rounds to {target(runs)}"] = [_rounds_cell(row) for row in rows]
    if len(table) == 1 and table.epsilon.notna().all():  # It has no table of comparisons.
        texts["", "epsilon"] = [f"{table.epsilon.iloc[0]:.3g}"]
    texts["", "seeds"] = [_seeds(runs[runs.label == label]) for label in table.index]
    return _without_empty(pd.DataFrame(texts, table.index, dtype=object))


def notes(runs: pd.DataFrame) -> list[str]:
    """The notes below the tables, which say how their numbers were computed."""
    table, metric = scores.summarize(runs), scores.headline(runs)
    if not table.seeds.any():
        return ["There is no score: no run has been evaluated, or those that were have diverged."]
    spread = "There is one seed, so no deviation is given."
    if table.seeds.max() > 1:
        spread = "± is the standard deviation over seeds."
    lines = [f"{_units(runs)} {definition(runs)} {spread}"]
    if table.target.notna().all():
        higher = metric.higher_is_better
        origin = " (nine tenths of the best score)" if higher else " (a tenth above the best score)"
        lines.append(
            f"The target is {target(runs)}{origin * bool(runs.target_is_default.all())}. "
            f"Rounds are counted to the first evaluation at or {'above' if higher else 'below'} it."
        )
    if len(trivial := table.trivial.dropna().unique()):
        values = listed((score_text(metric, value) for value in trivial), "or")
        lines.append(
            f"The trivial score, {values}, is that of the best constant prediction on the test set."
        )
    if table.lead_seeds.max() > 1:
        lines.append(
            "A lead is the mean difference over the seeds that both methods finished, signed so "
            "that more is better, with Student's 95% interval in brackets. A score is bold if the "
            "interval of its lead over every other method lies above zero."
        )
    if len(private := table.run[table.epsilon.notna()]):
        deltas = dict.fromkeys(f"{run.config['privacy.delta']:g}" for run in private)
        lines.append(
            f"Epsilon is for one client's data in one run, at delta {listed(deltas)}. "
            "It covers the released files: the global model with its statistics, its average and "
            "its preprocessing. These scores, the diagnostics and tuning are the simulator's view, "
            "which it does not cover. The noise comes from a known seed: this is a simulation."
        )
    bounds = table.run[table.bound != ""]
    if any(
        run.config["privacy.clip_norm"] and "plain_centralized" not in run.record["rules_off"]
        for run in bounds
    ):
        lines.append("Training alone and centralized training go without the others' privacy.")
    lines += unseen.notes(runs)
    if any(table.trials):
        lines.append(
            "Tuned values were chosen for each method by their validation score on the first seed."
        )
    lines += [f"{label}: {text}" for label, edges in table.edges.items() for text in edges]
    if table.undecided.any():
        lines.append("Tuning has not ended, so each value that was tried has a row. Launch again.")
    if any(run.traits.tests_with_batch_statistics for run in table.run):
        lines.append(f"{TEST_BATCH} The model normalizes each test batch with its own statistics.")
    if (table.bound == scores.FLOOR).any():
        lines.append(
            f"{ALONE} Every client trained alone. This is the mean of their models' scores on the "
            "whole split, for at most 20 of them."
        )
    if not scores.has_test_score(table).all():
        lines.append(
            f"{NO_GLOBAL_MODEL} These runs have no global model, as the clients keep part of it to "
            "themselves, and are judged by the clients' scores. This one is that of their weighted "
            "mean, a model that no client uses."
        )
    if ((table.seeds > 0) & ~table.complete).any():
        lines.append(
            f"{INCOMPLETE} Not every seed finished. The score is that of the finished runs. If "
            "none has finished, it is that of the unfinished runs so far. Diverged runs never "
            "count."
        )
    return lines


def definition(runs: pd.DataFrame) -> str:
    """The sentence that says what a run's score is."""
    scored = runs.run[(runs.evaluations > 0) & (runs.state != "diverged")]
    curves = [run.metric(f"test/{run.headline.name}") for run in scored]
    wanted = [scored_rounds(curve.index[-1]) for curve in curves]
    if wanted and all(len(rounds) == 1 for rounds in wanted):
        return "A run's score is its last evaluation."
    which = "up to ten rounds in its last fifth"
    if len(set(wanted)) == 1:
        first, second, *more = rounds = wanted[0]
        which = "rounds " + (f"{first}, {second}, ..., {more[-1]}" if more[1:] else listed(rounds))
    pairs = zip(curves, wanted, strict=True)
    is_exact = all(set(rounds) <= set(curve.index) for curve, rounds in pairs)
    nearest = "" if is_exact else ", with the nearest evaluation in place of a missing one"
    return f"A run's score is its mean over {which}{nearest}."


def target(runs: pd.DataFrame) -> str:
    metric = scores.headline(runs)
    return f"{metric.scale * runs.target.iloc[0]:g}{'%' * metric.is_fraction}"


def spans(table: pd.DataFrame) -> list[tuple[str, int]]:
    """Each upper heading, with the number of columns below it."""
    upper = itertools.groupby(heading for heading, _ in table.columns)
    return [(heading, len(list(members))) for heading, members in upper]


def as_text(runs: pd.DataFrame) -> str:
    """A section's tables and notes. Only the user's own names can be other than ASCII."""
    section, parts = runs.section.iloc[0], []
    if section:
        parts.append(f"{section}\n{'=' * len(section)}")
    tables = comparisons(runs)
    is_titled = len(tables) > 1 or not runs.has_global_model.all()
    for title, table in tables.items() if is_titled or runs.label.nunique() > 1 else ():
        parts += [f"{title}:"] * is_titled
        # A terminal is too narrow for several settings side by side, so each gets a table.
        for setting, _ in spans(table):
            own = table[setting]
            parts.append(_text_table(own[own.ne("").any(axis=1)], [setting or "method", *own]))
    parts.append(with_two_headings(details(runs).rename(columns=lambda n: n.removeprefix("with "))))
    return "\n\n".join([*parts, "\n".join(textwrap.fill(_ascii(n), 100) for n in notes(runs))])


def with_two_headings(table: pd.DataFrame) -> str:
    """A table that is too wide for a terminal is cut into two, and those again if need be."""
    upper = [text for whose, count in spans(table) for text in [whose] + [""] * (count - 1)]
    lower = [name for _, name in table.columns]
    text = _text_table(table, ["\nmethod", *map("{}\n{}".format, upper, lower)])
    if max(map(len, text.splitlines())) <= _WIDEST or len(lower) < 4:
        return text
    half = (len(lower) + 1) // 2
    return "\n\n".join(map(with_two_headings, [table.iloc[:, :half], table.iloc[:, half:]]))


def as_csv(runs: pd.DataFrame) -> str:
    """A row for each label of every section, with what the page shows in percent as fractions."""
    tables = [scores.summarize(own) for own in scores.sections(runs)]
    subjects = pd.DataFrame(map(grouping.effective_fields, runs.run), runs.run)
    differing = [name for name in ("data.name", "model.name") if subjects[name].nunique() > 1]
    fields = sorted({*differing, *(name for own in runs.fields for name in own)})
    names = [
        name
        for table in tables
        for name, whose in scores.columns(table.metrics.iloc[0]).whose.items()
        if whose != scores.UNSEEN or table[name].notna().any()
    ]
    numbers = [
        *(name + ending for name in dict.fromkeys(names) for ending in ("", "_std")),
        *("seeds", "evaluations", *STATES, "target", _ROUNDS, f"{_ROUNDS}_std", "seeds_at_target"),
        *("upload_bytes", "epsilon", "has_global_model", "runs", "method", "baseline"),
        *(name + end for name in ("lead", "lead_averaged") for end in ("", "_low", "_high")),
        *("trivial", "section"),
    ]
    folders = runs.run.map(lambda run: run.name).groupby([runs.section, runs.label]).agg("; ".join)
    rows = [
        {
            name: row.fields.get(name, grouping.effective_fields(row.run).get(name))
            for name in fields
        }
        | {**row, "runs": folders[row.section, label]}
        for table in tables
        for label, row in table.iterrows()
    ]
    leading = ["norm", *["variant"] * any(runs.variant), *fields]
    return safe_csv(pd.DataFrame(rows, columns=[*leading, *numbers], dtype=object))


def safe_csv(frame: pd.DataFrame) -> str:
    """Returns CSV in which a spreadsheet takes no text for a formula."""
    safe = frame.rename(columns=_no_formula).map(_no_formula)
    return safe.to_csv(index=False, lineterminator="\n")


def _global_cells(row: pd.Series, table: pd.DataFrame, wins: bool) -> dict[str, str]:
    metric = scores.headline(table)

    def lead(name: str) -> str:
        if math.isnan(row[name]):
            return "baseline" if row.method == row.baseline else MISSING
        mean, low, high = (metric.format(row[name + end] + 0.0) for end in ("", "_low", "_high"))
        return f"{'+' if row[name] > 0 else ''}{mean}" + f" [{low}, {high}]" * int(
            row[f"{name}_seeds"] > 1
        )

    cells = {
        f"test {metric.label}": (Bold if wins else str)(_cell(row, metric.name, metric)),
        f"lead over {row.baseline}": lead("lead"),
        "averaged": _cell(row, f"{metric.name}_averaged", metric),
        "lead, both averaged": lead("lead_averaged"),
        **_tuned_cells(row, table),
        "epsilon": MISSING if math.isnan(row.epsilon) else f"{row.epsilon:.3g}",
    }
    if any(run.config["compression.kind"] != "none" for run in table.run):
        sent = row.upload_bytes / 1e6
        cells["MB uploaded"] = (
            MISSING if math.isnan(sent) else f"{sent:,.{1 if sent >= 10 else 3}f}"
        )
    if table.setting.nunique() == 1 and not math.isnan(row.target):
        cells[f"rounds to {target(table)}"] = _rounds_cell(row)
    return cells


def _tuned_cells(row: pd.Series, table: pd.DataFrame) -> dict[str, str]:
    return {
        field_text(name): value_text(row.fields[name]) if name in row.fields else MISSING
        for name in dict.fromkeys(name for run in table.run for name in run.tuned)
    }


def _by_setting(table: pd.DataFrame, cells: list[dict[str, str]]) -> pd.DataFrame:
    texts = pd.DataFrame(cells, table.method, dtype=object)
    by_setting = texts.groupby(table.setting.to_numpy(), sort=False)
    wide = pd.concat({name: _without_empty(own) for name, own in by_setting}, axis=1, sort=False)
    return wide.fillna("")


def _without_empty(texts: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the columns that say nothing, but never the first."""
    says = ~texts.isin([MISSING, "baseline"]).all()
    return texts.loc[:, [True, *says.iloc[1:]]]


def _cell(row: pd.Series, column: str, metric: Metric) -> str:
    is_headline = column in (metric.name, "client_mean") and metric == row.metrics[0]
    is_own_headline = is_headline and (column == metric.name or not row.has_global_model)
    if is_own_headline and not row.seeds and not row.finished:
        return "unfinished" if row.unfinished else "diverged"
    if math.isnan(row[column]):
        return MISSING
    text = metric.format(row[column], row[f"{column}_std"])
    if not row.has_global_model and not column.startswith("client_"):
        text += ALONE if row.bound == scores.FLOOR else NO_GLOBAL_MODEL
    if is_own_headline and row.run.traits.tests_with_batch_statistics:
        text += TEST_BATCH
    return text if row.complete else text + INCOMPLETE


def _rounds_cell(row: pd.Series) -> str:
    if not row.seeds or not row.has_global_model:
        return MISSING
    spread = "" if math.isnan(row.rounds_to_target_std) else f" ± {row.rounds_to_target_std:.0f}"
    text = f"{row.rounds_to_target:.0f}{spread}" if row.seeds_at_target else "not reached"
    if 0 < row.seeds_at_target < row.seeds:
        text += f" ({row.seeds_at_target} of {row.seeds} seeds)"
    return text if row.complete else text + INCOMPLETE


def _seeds(seeds: pd.DataFrame) -> str:
    if seeds.state.eq("finished").all():
        return str(len(seeds))
    parts = []
    for state in STATES:
        if runs := list(seeds.run[seeds.state == state]):
            rounds = [run.status["round"] if state == "diverged" else run.reached for run in runs]
            span = " to ".join(map(str, sorted({min(rounds), max(rounds)})))
            parts.append(f"{len(runs)} {state}" + f" (round {span})" * (state != "finished"))
    return ", ".join(parts)


def _units(runs: pd.DataFrame) -> str:
    """Sentences on the units of the scores, and on those where lower is better."""
    metrics = [metric for metric in runs.metrics.iloc[0] if not metric.by_class]
    sentences = []
    for unit in dict.fromkeys(metric.unit for metric in metrics if metric.unit):
        labels = [metric.label for metric in metrics if metric.unit == unit]
        verb, name = "are" if labels[1:] else "is", "percent" if unit == "%" else unit
        sentences.append(f"{capitalized(listed(labels))} {verb} in {name}.")
    if errors := [metric.label for metric in metrics if not metric.higher_is_better]:
        sentences.append(f"For {listed(errors)}, lower is better.")
    return " ".join(sentences)


def _text_table(table: pd.DataFrame, header: list[str]) -> str:
    body = [[label, *map(_ascii, texts)] for label, *texts in table.itertuples(name=None)]
    return tabulate(body, header, "plain", disable_numparse=True)


def _ascii(text: str) -> str:
    marks = {"±": "+-", NO_GLOBAL_MODEL: "^", TEST_BATCH: "~", ALONE: "#"}
    return text.translate(str.maketrans(marks))


def _no_formula(value: object) -> object:
    """Puts a quote before text that starts with one of =+-@, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    # Where the decimal mark is a comma, a spreadsheet starts a new field at each semicolon.
    parts = printable(value).split(";")
    return ";".join(f"'{p}" if p.lstrip().startswith(tuple("=+-@")) else p for p in parts)
