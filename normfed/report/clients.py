"""How each client does after the last round: a table, a sentence and a figure."""

import math
import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd

from normfed.metric import Metric, over_clients
from normfed.report import tables
from normfed.report.words import listed, printable, score_text

MOST_NAMED = 12  # More clients than these are shown by their spread alone.
_MOST_METHODS, _MOST_LISTED, _FEW_EXAMPLES = 2, 6, 20
KEEP_THEIR_IDS = "natural", "file"  # Any other partition makes new clients for each seed.
_SUMMARIES = {"mean": "mean", "std": "spread", "worst_tenth": "worst tenth"}


class ByClient(NamedTuple):
    """A section's scores by client.

    Attributes:
      metric: the headline, or else the first metric that any client has.
      runs: the finished runs that have them.
      named: those of them whose clients can be shown by name, over all seeds or else the first.
      note: what a reader must know about those.
    """

    metric: Metric
    runs: pd.DataFrame
    named: pd.DataFrame
    note: str

    def scores(self, row: pd.Series, unseen: bool = False) -> pd.Series:
        """By id, the scores of the run's clients that have test examples, if wanted also unseen."""
        own = _tested(row)
        own = own if unseen else own[~own.unseen]
        return own.reindex(columns=[self.metric.name])[self.metric.name]

    def has_trained(self, row: pd.Series) -> pd.Series:
        return ~_tested(row).unseen

    def summaries(self) -> pd.DataFrame:
        """For each label, the seeds' means of `mean`, `std` and `worst_tenth`."""
        rows = [over_clients(self.metric, self.scores(row)) for _, row in self.runs.iterrows()]
        table = pd.DataFrame(rows, self.runs.label, list(_SUMMARIES), float)
        return table.groupby(level=0, sort=False).mean()

    def seeds(self, label: str) -> pd.DataFrame:
        return self.named[self.named.label == label]

    def by_name(self, label: str, unseen: bool = False) -> pd.Series:
        """Each client's mean over the label's seeds, if it can be named."""
        seeds = [self.scores(row, unseen) for _, row in self.seeds(label).iterrows()]
        return pd.concat(seeds).groupby(level=0, sort=False).mean() if seeds else pd.Series()


def by_client(runs: pd.DataFrame) -> ByClient | None:
    """None unless a run has scored at least two clients."""
    runs = runs[[run.state == "finished" and run.clients is not None for run in runs.run]]
    runs = runs[[run.clients.examples.gt(0).sum() > 1 for run in runs.run]]
    if runs.empty:
        return None
    known = {name for run in runs.run for name in run.clients.dropna(axis=1, how="all")}
    if not (metrics := [metric for metric in runs.metrics.iloc[0] if metric.name in known]):
        return None
    named, note = runs, ""
    if any(run.config["partition.kind"] not in KEEP_THEIR_IDS for run in runs.run):
        first = runs.seed.min()
        named = runs[runs.seed == first]
        if len(named) < len(runs):
            note = f" Each seed has its own clients, so the named ones are those of seed {first}."
    if len({name for _, row in named.iterrows() for name in _tested(row).index}) > MOST_NAMED:
        named, note = runs[:0], ""
    return ByClient(metrics[0], runs, named, note)


def table(runs: pd.DataFrame) -> tuple[str, pd.DataFrame] | None:
    """A caption, and text with a row for each label and a column for each summary and client."""
    if (found := by_client(runs)) is None:
        return None
    metric, rows = found.metric, {}
    for label, summary in found.summaries().iterrows():
        seeds = found.seeds(label)
        rows[label] = {
            ("Over the clients", h): _text(metric, summary[n]) for n, h in _SUMMARIES.items()
        }
        for name, value in found.by_name(label, unseen=True).items():
            mark = "" if found.has_trained(seeds.iloc[0]).get(name, True) else " (unseen)"
            rows[label]["Each client", name] = _text(metric, value) + mark
    texts = pd.DataFrame(list(rows.values()), list(rows), dtype=object).fillna(tables.MISSING)
    caption = (
        f"Each client's {metric.label} on its own test data, after the last round. The spread is "
        f"the standard deviation over the clients that trained.{found.note}"
    )
    return caption, texts.set_axis(pd.MultiIndex.from_tuples(texts.columns), axis=1)


def as_text(runs: pd.DataFrame) -> list[str]:
    """The paragraphs for a terminal, which has room for the table only if the data names a few."""
    is_named = all(run.config["partition.kind"] in KEEP_THEIR_IDS for run in runs.run)
    if not is_named or not (found := table(runs)) or len(found[1].columns) == len(_SUMMARIES):
        return []
    return [textwrap.fill(found[0], 100), tables.with_two_headings(found[1])]


def sentences(runs: pd.DataFrame) -> str:
    """The clients' spread and their worst tenth, for the methods at both ends if there are many."""
    if (found := by_client(runs)) is None:
        return ""
    metric, summaries = found.metric, found.summaries().dropna()
    order = (metric.sign * summaries.worst_tenth).sort_values(ascending=False).index

    def clause(label: str) -> str:
        mean, _, worst = (score_text(metric, value) for value in summaries.loc[label])
        own = (metric.sign * found.by_name(label)).dropna()
        who = "" if found.note or own.empty else f", with client {own.idxmin()} last"
        return f"{worst} for {label} (mean {mean}{who})"

    if order.empty:
        return ""
    is_cut = len(order) > _MOST_METHODS
    clauses = " and ".join(map(clause, order[[0, -1]] if is_cut else order))
    text = f"After the last round, the clients' worst tenth has a mean {metric.label} of {clauses}."
    return text + " The other methods lie between." * is_cut + _without_score(found) + _few(found)


def worst_first(found: ByClient, row: pd.Series) -> pd.Series:
    """The run's score at each hundredth of its clients, from the worst to the best."""
    metric, shares = found.metric, np.arange(101)
    if (own := found.scores(row).dropna()).empty:
        return own
    values = np.percentile(metric.sign * own, shares, method="inverted_cdf")
    return pd.Series(metric.sign * values, shares)


def _without_score(found: ByClient) -> str:
    """Names the clients of the first run that lack the headline, as AUROC needs two classes."""
    row = found.runs.iloc[0]
    own, headline = _tested(row), row.metrics[0]
    lacking = own.index[own.reindex(columns=[headline.name]).isna().all(axis=1)]
    if lacking.empty:
        return ""
    who = f"{len(lacking)} of {len(own)} clients"
    if len(lacking) <= _MOST_LISTED:
        who = f"client{'s' * (len(lacking) > 1)} {listed(lacking)}"
    why = ", whose test examples are of one class" * (headline.name in ("auroc", "auprc"))
    seed = "" if row.run.config["partition.kind"] in KEEP_THEIR_IDS else f" of seed {row.seed}"
    return f" There is no {headline.label} for {who}{seed}{why}."


def _few(found: ByClient) -> str:
    """Names the clients of the first run whose score rests on a handful of examples."""
    counts = _tested(found.runs.iloc[0]).examples
    if (few := counts[counts < _FEW_EXAMPLES]).empty:
        return ""
    who = f"{len(few)} of {len(counts)} clients have fewer than {_FEW_EXAMPLES}"
    if len(few) <= _MOST_LISTED:
        who = listed(f"client {name} has {count}" for name, count in few.items())
    return f" Some clients' scores are uncertain, for want of test examples: {who}."


def _tested(row: pd.Series) -> pd.DataFrame:
    own = row.run.clients[row.run.clients.examples > 0]
    return own.set_axis(list(map(printable, own.client)))


def _text(metric: Metric, value: float) -> str:
    return tables.MISSING if math.isnan(value) else metric.format(value)
