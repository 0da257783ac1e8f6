"""The sentences that open a section. Each says what was measured, and where to see it."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from normfed.report import ablation, bounds, calibration, clients, commands, scores, unseen
from normfed.report.grouping import OWN_MODEL, Fields, other_differences
from normfed.report.scores import Lead
from normfed.report.words import amount, capitalized, field_text, listed, printable, score_text
from normfed.workdir import partition
from normfed.workdir.runs import Run

_MOST_NAMED, _MOST_CLIENTS, _MOST_ATTACKS = 6, 10, 4
# A run without diagnostics is tested only in the second way.
_OTHER_STATISTICS = {
    "_true_statistics": "true statistics",
    "_batch_statistics": "each test batch's own statistics",
}
# The policies to try, in order, if the statistics or the weights are at fault.
_FOR_STATISTICS, _FOR_WEIGHTS = ("recompute", "pooled"), ("freeze", "hybrid", "sync")
_LEAST_DRIFT = 0.05  # in standard deviations of a layer's output
# Weights run away if their norm grows by the first factor, or by the second in the later half.
_GROWTH, _LATE_GROWTH = 10, 2
_FAR = 2  # An upload stands out from this many times an honest one's distance.
_DISTANCES = {
    "faulty/upload_distance": "updates",
    "faulty/upload_mean_distance": "running means",
    "faulty/upload_var_distance": "running variances",
}


class Finding(NamedTuple):
    """Some sentences, the figure that shows them or else `scores`, and what to run next."""

    text: str
    evidence: str = "scores"
    command: str = ""


def headlines(runs: pd.DataFrame) -> list[str]:
    """Who wins in each setting, who has not learned, and how methods without a global model do."""
    table, metric = scores.summarize(runs), scores.headline(runs)
    verdicts, winners = scores.judge(runs), scores.winners(runs)
    of_unseen = unseen.headlines(runs)
    whose = ["among the clients that trained"] * bool(of_unseen)
    lines = [
        _prefix([f"with {setting}"] * bool(setting) + whose)
        + _verdict(table, front, margins, front in winners)
        for setting, (front, margins) in verdicts.items()
    ]
    if lines and all(lead.seeds < 2 for _, own in verdicts.values() for lead in own.values()):
        lines = [
            "No winner is named: one seed cannot tell a lead from chance. Add --sweep=seed=0,1,2."
        ]
    if rest := len(lines[_MOST_NAMED:]):
        lines[_MOST_NAMED:] = [f"In the other {rest} settings, a winner is bold in the table."]
    for trivial, rows in table[scores.is_trivial(table)].groupby("trivial"):
        lines.append(
            f"{_names(rows.index)} {'do' if len(rows) > 1 else 'does'} not beat the trivial score "
            f"of {score_text(metric, trivial)}, which one prediction for all examples gets."
        )
    if len(personal := table.score[~scores.has_test_score(table)].dropna().head(_MOST_NAMED)):
        each = listed(
            f"{score_text(metric, value)} for {label}" for label, value in personal.items()
        )
        lines.append(f"Without a global model, the clients' mean {metric.label} is {each}.")
    return of_unseen + lines + bounds.sentences(runs)


def find(runs: pd.DataFrame) -> list[Finding]:
    """The runs need the column `means`, which `loading.with_diagnostics` adds."""
    kinds = _faults, _unseen, _ablation, _batch_norm, _averaging, _other_scores, _drift, _growth
    return [finding for kind in kinds for finding in kind(runs)]


def faulty_clients(run: Run) -> str:
    """The run's faulty clients by the ids that the user knows, or nothing if there are none."""
    ids = list(map(printable, partition.faulty_clients(run.partition())))
    if rest := len(ids[_MOST_CLIENTS:]):
        ids[_MOST_CLIENTS:] = [f"{rest} more, which partition.json lists"]
    return listed(ids) if ids else ""


def _verdict(table: pd.DataFrame, front: str, margins: dict[str, Lead], wins: bool) -> str:
    metric, name = scores.headline(table), table.method
    behind = sorted((m for m in margins if margins[m].low > 0), key=lambda m: margins[m].mean)
    ahead = [label for label, lead in margins.items() if lead.high < 0]
    unpaired = [label for label, lead in margins.items() if lead.seeds < 2]
    level = [label for label in margins if label not in behind + ahead + unpaired]
    text = "No clear winner."
    if wins:
        value = score_text(metric, table.score[front])
        text = f"{name[front]} wins, with a test {metric.label} of {value}."
    elif ahead:
        text = (
            f"No clear winner: {name[front]} is best on validation, but on the test set "
            f"{name[ahead[0]]} leads it by {(-margins[ahead[0]]).in_sentence(metric)}."
        )
    elif level:
        names = listed(name[[front, *level]])
        text = f"No clear winner: {names} are level, as far as these seeds can tell."
    if behind:
        others = f", and {listed(name[behind[1:]])} by more" if behind[1:] else ""
        lead = margins[behind[0]].in_sentence(metric)
        text += f" {'It' if wins else name[front]} leads {name[behind[0]]} by {lead}{others}."
    if unpaired:
        text += f" {name[front]} shares fewer than two seeds with {listed(name[unpaired])}."
    is_rival = (table.setting == table.setting[front]) & (table.bound == table.bound[front])
    if len(unranked := name[is_rival & ~table.ranked]):
        text += f" Not ranked: {listed(unranked)}."
    return text


def _prefix(parts: list[str]) -> str:
    return f"{capitalized(', '.join(parts))}: " if parts else ""


def _unseen(runs: pd.DataFrame) -> Iterator[Finding]:
    texts = list(unseen.findings(runs))
    texts[-1:] = [
        f"{text} All that follows is about the clients that trained." for text in texts[-1:]
    ]
    return map(Finding, texts)


def _ablation(runs: pd.DataFrame) -> Iterator[Finding]:
    return (Finding(text, "ablation", command) for text, command in ablation.explain(runs))


def _batch_norm(runs: pd.DataFrame) -> Iterator[Finding]:
    """Explains plain batch norm if it is there, in the setting where it most surely loses."""
    table, metric, cases = scores.summarize(runs), scores.headline(runs), []
    tested = table[[metric.name + suffix for suffix in _OTHER_STATISTICS]].notna()
    uses_batch = tested.any(axis=1) | table.run.map(lambda r: r.traits.tests_with_batch_statistics)
    for label, row in table[table.ranked].iterrows():
        has_true, has_batch = tested.loc[label]
        is_plain = _policy(row.run) == "average"
        # Weights that trained with the global statistics have no true ones, so none were taken.
        if has_true or (has_batch and is_plain):
            others = table[table.ranked & ~uses_batch & (table.setting == row.setting)]
            reference = _reference(runs, row, others)
            loss = Lead() if reference is None else scores.lead(runs, reference.label, label)
            priority = is_plain, loss.low > 0, -math.inf if reference is None else loss.mean
            cases.append((priority, row, reference, list(_OTHER_STATISTICS)[not has_true]))
    if cases and ablation.leads(runs).empty:  # An ablation says more, and has its own advice.
        yield from _explain(runs, *max(cases, key=lambda case: case[0])[1:])


def _reference(runs: pd.DataFrame, row: pd.Series, others: pd.DataFrame) -> pd.Series | None:
    """The most similar of the other methods. Test scores play no part in the choice."""
    metric = scores.headline(runs)

    def rank(other: pd.Series) -> tuple[int, bool, float, bool]:
        validation = metric.sign * other[f"validation_{metric.name}"]
        by_validation = math.inf if math.isnan(validation) else -validation
        differences = len(other_differences(row.run, other.run))
        return differences, other.norm == "none", by_validation, other.norm != "layer"

    ordered = sorted((other for _, other in others.iterrows()), key=rank)
    return next((each for each in ordered if scores.lead(runs, each.label, row.label).seeds), None)


def _explain(
    runs: pd.DataFrame, row: pd.Series, reference: pd.Series | None, suffix: str
) -> Iterator[Finding]:
    """Splits the loss into the part that other statistics bring back, and the rest.

    The split isolates a cause, because both scores are of the same weights. What in training made
    the weights worse is not isolated by it, so the sentences say nothing about that.
    """
    metric, regained = scores.headline(runs), scores.lead(runs, row.label, row.label, suffix)
    name = f"With {row.setting}, {row.method}" if row.setting else row.method
    tested = (
        f"Testing the same weights with {_OTHER_STATISTICS[suffix]} {regained.as_change(metric)}"
    )
    if reference is None:
        fields: Fields = {"model.norm": "layer"}
        if row.norm == OWN_MODEL:
            fields["model.replace_norms"] = True
        yield Finding(
            f"{name} uses batch norm. What that costs is not known, as no method without it has "
            f"finished. {tested}. To measure the cost:",
            command=commands.compare(runs, [row.label], {"layer": fields}),
        )
        return

    loss = scores.lead(runs, reference.label, row.label)
    differences = ", ".join(map(field_text, other_differences(row.run, reference.run)))
    caveat = f" The two also differ in: {differences}." * bool(differences)
    least = scores.least_difference(metric, reference.score)
    text = f"{name} trails {reference.method} by {loss.in_sentence(metric)}"
    if not (loss.low > 0 or loss.mean > least):
        yield Finding(
            f"{name} shows no loss to explain: its lead over {reference.method} is "
            f"{(-loss).in_sentence(metric)}.{caveat}"
        )
    elif loss.low <= 0:
        yield Finding(
            f"{text}, which may be chance.{caveat} {tested}. To see whether there is a loss to "
            "explain, run twice as many seeds:",
            command=commands.compare(runs, [row.label, reference.label], more_seeds=True),
        )
    else:
        back = min(max(regained.mean, 0), loss.mean)
        share = "so none of it comes back: it lies in the trained weights."
        if back == loss.mean:
            share = "which is all of it."
        elif back:
            share = (
                f"which is {back / loss.mean:.0%} of it. The other "
                f"{amount(metric, loss.mean - back)} stay: they lie in the trained weights."
            )
        yield Finding(f"{text}.{caveat} {tested}, {share}")
        if row.run.config["attack.kind"] == "none":  # No policy is a remedy for an attack.
            yield from _remedies(runs, row, reference, by_statistics=back >= loss.mean / 2)


def _remedies(
    runs: pd.DataFrame, row: pd.Series, reference: pd.Series, by_statistics: bool
) -> Iterator[Finding]:
    """The best other policy among these runs, and the next one to try."""
    table, config = scores.summarize(runs), row.run.config
    alike = table[(table.setting == row.setting) & (table.norm == row.norm)]
    alike = alike[[not other_differences(row.run, run) for run in alike.run]]
    policies = alike.run.map(_policy)
    others = alike[alike.ranked & (policies != _policy(row.run))]
    gains = {o.method: scores.lead(runs, label, row.label) for label, o in others.iterrows()}
    sentences = [
        f"{method}, with another statistics policy, {gain.as_change(scores.headline(runs))}."
        for method, gain in sorted(gains.items(), key=lambda item: -item[1].mean)[:2]
        if gain.seeds
    ]
    wanted = _FOR_STATISTICS if by_statistics else _FOR_WEIGHTS
    new: dict[str, Fields] = {}
    if untried := [p for p in wanted if p not in set(policies) and _allows(row.run, p)]:
        what = "the statistics for testing" if by_statistics else "what training normalizes with"
        sentences.append(f"Next, try the policy {untried[0]}, which changes {what}:")
        new = {untried[0]: {"statistics.policy": untried[0]}}
    elif by_statistics and config["privacy.clip_norm"] and config["privacy.statistics_share"] < 0.5:
        sentences.append("Next, give the statistics a larger share of the privacy budget:")
        new = {"half": {"privacy.statistics_share": 0.5}}
    if sentences:
        command = commands.compare(runs, [row.label, reference.label], new) if new else ""
        yield Finding(" ".join(sentences), command=command)


def _allows(run: Run, policy: str) -> bool:
    """Whether a launch would accept the policy with the run's other settings."""
    if run.config["model.norm"] == "batch_renorm" and policy in _FOR_WEIGHTS:
        return False
    if run.config["privacy.clip_norm"]:  # Here `pooled` is the same as `average`.
        return policy == "freeze"
    return run.config["server.aggregator"] == "mean" or policy in ("freeze", "pooled")


def _policy(run: Run) -> str:
    return run.config["statistics.policy"]


def _averaging(runs: pd.DataFrame) -> Iterator[Finding]:
    """What the server's moving average is worth."""
    metric, labels = scores.headline(runs), runs.label[runs.has_global_model].unique()
    pairs = [(label, label) for label in labels]
    leads = scores.leads(runs, pairs, f"{metric.name}_averaged", metric.name)
    if gains := sorted(each for each in zip(leads, labels, strict=True) if each[0].seeds):
        ends = {label: gain for gain, label in (gains[0], gains[-1])}
        parts = ", and ".join(
            f"{gain.as_change(metric)} for {label}" for label, gain in ends.items()
        )
        rest = " The other methods lie between." if gains[2:] else ""
        yield Finding(f"Against the last global model, its moving average {parts}.{rest}")


def _other_scores(runs: pd.DataFrame) -> Iterator[Finding]:
    for find, evidence in (calibration.sentence, "other_scores"), (clients.sentences, "by_client"):
        if text := find(runs):
            yield Finding(text, evidence)


def _drift(runs: pd.DataFrame) -> Iterator[Finding]:
    largest: dict[str, tuple[str, float]] = {}
    for label, seeds in runs[runs.state != "diverged"].groupby("label", sort=False):
        # Clients with different labels differ at the head, whatever their norm.
        hidden = _mean_over_seeds(means.by_layer for means in seeds.means).iloc[:-1]
        if len(shifts := hidden.get("probe_mean_shift", pd.Series()).dropna()):
            largest[label] = printable(shifts.idxmax()), shifts.max()
    apart = sorted(
        (m for m in largest if largest[m][1] >= _LEAST_DRIFT), key=lambda m: -largest[m][1]
    )
    by_layer, sentences = collections.defaultdict(list), []
    for label in apart[:_MOST_NAMED]:
        by_layer[largest[label][0]].append(f"{largest[label][1]:.2f} for {label}")
    if places := [f"at the layer {layer}, by {listed(each)}" for layer, each in by_layer.items()]:
        sentences.append(
            f"Among the hidden layers, the clients drift apart most {'; '.join(places)} (standard "
            "deviations of that layer's output, on a batch that all clients share)."
        )
    if rest := len(apart[_MOST_NAMED:]):
        sentences.append(f"In {rest} more methods they drift apart less.")
    if close := [label for label in largest if label not in apart]:
        sentences.append(
            f"For {_names(close)} the clients stay together: no hidden layer's output differs by "
            f"more than {max(largest[label][1] for label in close):.2f} standard deviations."
        )
    if sentences:
        yield Finding(" ".join(sentences), "shift")


def _growth(runs: pd.DataFrame) -> Iterator[Finding]:
    sentences, calm = [], {}
    for label, seeds in runs.groupby("label", sort=False):
        if rounds := [run.status["round"] for run in seeds.run if run.state == "diverged"]:
            count = f" in {len(rounds)} of {len(seeds)} seeds" * (len(seeds) > 1)
            sentences.append(f"{label} diverged{count}, from round {min(rounds)}.")
            continue
        if (norms := _mean_over_seeds(means.kernel_norms for means in seeds.means)).empty:
            continue
        # A layer that starts near zero grows by any factor, without becoming large.
        norms["first"] = norms["first"].clip(lower=norms["first"].median() / _GROWTH)
        overall, late = norms["last"] / norms["first"], norms["last"] / norms["middle"]
        is_large = norms["last"] >= norms["first"].median()
        if len(away := overall[(overall >= _GROWTH) | ((late >= _LATE_GROWTH) & is_large)]):
            layer = away.idxmax()
            sentences.append(
                f"The weights of {label} run away: the kernel of {printable(layer)} has grown to "
                f"{overall[layer]:.3g} times its norm in round 1, and by a factor of "
                f"{late[layer]:.3g} in the later half."
            )
        elif overall.notna().any():
            calm[label] = overall.max()
    if rest := len(sentences[_MOST_NAMED:]):
        sentences[_MOST_NAMED:] = [f"{rest} more do likewise."]
    if calm:
        which = f"For {_names(list(calm))} no" if sentences else "No"
        sentences.append(
            f"{which} weights run away: a kernel's norm ends at no more than "
            f"{max(calm.values()):.2f} times that of round 1."
        )
    if sentences:
        yield Finding(" ".join(sentences), "weights")


def _faults(runs: pd.DataFrame) -> Iterator[Finding]:
    """Who was faulty and how their uploads stand out, from the first run of each kind of attack."""
    attacks: dict[str, pd.Series] = {}
    for _, row in runs.drop_duplicates("label").iterrows():
        if faulty_clients(row.run):
            values = [value for name, value in row.run.config.items() if name.startswith("attack.")]
            attacks.setdefault(repr(values), row)
    for row in list(attacks.values())[:_MOST_ATTACKS]:
        text = (
            f"Under the attack {printable(row.run.config['attack.kind'])}, the faulty clients of "
            f"seed {row.seed} are: {faulty_clients(row.run)}."
        )
        medians = row.means.by_round.filter(like="faulty/").median().dropna()
        if len(distances := medians.filter(list(_DISTANCES))):
            how = "uploads lie among the honest ones, within"
            if distances.max() >= _FAR:
                how = f"{_DISTANCES[distances.idxmax()]} stand out most, at"
            text += (
                f" For {row.method}, their {how} {distances.max():.3g} times an honest client's "
                "distance from the honest mean."
            )
            if (cosine := medians.get("faulty/upload_cosine", 1)) < 0:
                text += f" Their updates point against that mean, with a cosine of {cosine:.2f}."
        yield Finding(text, "faults")


def _mean_over_seeds(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    frames = [frame for frame in frames if not frame.empty]
    return pd.concat(frames).groupby(level=0, sort=False).mean() if frames else pd.DataFrame()


def _names(labels: Sequence[str]) -> str:
    return f"{len(labels)} methods" if len(labels) > _MOST_NAMED else listed(labels)
