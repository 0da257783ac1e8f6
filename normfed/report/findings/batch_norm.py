"""Splits batch norm's loss into the part that true statistics bring back, and the rest.

The split isolates a cause, because both scores are of the same weights. What in training made the
weights worse is not isolated by it, so the sentences say nothing about that.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from normfed.report import commands, leads, names
from normfed.report.findings.finding import Finding
from normfed.report.grouping import OWN_MODEL, SeedGroup, effective_fields
from normfed.report.leads import Lead
from normfed.report.scores import Table

# With one seed there is no interval. A loss then counts from this many points, or this share.
_LEAST_POINTS, _LEAST_SHARE = 0.02, 0.05
# Runs of older versions were tested only in the second way.
_OTHER_STATISTICS = {
    "_true_statistics": "true statistics",
    "_batch_statistics": "each test batch's own statistics",
}
# The policies to try, in order, if the statistics or the weights are at fault.
_FOR_STATISTICS: dict[str, dict[str, Any]] = {"recompute": {}, "pooled": {}}
_FOR_WEIGHTS: dict[str, dict[str, Any]] = {
    "freeze": {},
    "hybrid": {"statistics.hybrid_rate": 0.1},
    "sync": {},
}


class _Case(NamedTuple):
    """A method with batch norm, and the method without it that it is held against."""

    group: SeedGroup
    reference: SeedGroup | None
    loss: Lead
    regained: Lead
    statistics: str


def find(table: Table) -> Iterator[Finding]:
    """Explains plain batch norm if it is there, in the setting where it most surely loses."""
    cases = [case for group in table.groups if (case := _case(table, group))]
    if cases:
        yield from _explain(table, max(cases, key=_priority))


def _priority(case: _Case) -> tuple[bool, bool, float]:
    loss = case.loss.mean if case.reference else -math.inf
    return _policy(case.group) == "average", case.loss.low > 0, loss


def _case(table: Table, group: SeedGroup) -> _Case | None:
    if not table.is_ranked(group):
        return None
    for suffix, statistics in _OTHER_STATISTICS.items():
        regained = leads.paired(group, group, suffix)
        # Weights that trained with the global statistics have no true ones, so none were taken.
        if regained.seeds and (suffix == "_true_statistics" or _policy(group) == "average"):
            reference = _reference(table, group)
            loss = leads.paired(reference, group) if reference else Lead()
            return _Case(group, reference, loss, regained, statistics)
    return None


def _reference(table: Table, group: SeedGroup) -> SeedGroup | None:
    """The most similar method without batch norm. Test scores play no part in the choice."""

    def rank(other: SeedGroup) -> tuple[Any, ...]:
        validation = table.headline.sign * table.rows[other][f"validation_{table.headline.name}"]
        by_validation = math.inf if math.isnan(validation) else -validation
        differences = len(_other_differences(group, other))
        return differences, other.norm == "none", by_validation, other.norm != "layer"

    candidates = [
        other
        for other in table.in_setting(group.setting)
        if table.is_ranked(other)
        and not _uses_batch_norm(table, other)
        and leads.paired(other, group).seeds
    ]
    return min(candidates, key=rank, default=None)


def _uses_batch_norm(table: Table, group: SeedGroup) -> bool:
    tested = (table.rows[group][table.headline.name + suffix] for suffix in _OTHER_STATISTICS)
    return group.traits.tests_with_batch_statistics or not all(map(math.isnan, tested))


def _explain(table: Table, case: _Case) -> Iterator[Finding]:
    metric, (group, reference, loss, regained, statistics) = table.headline, case
    name = f"With {group.setting}, {group.method}" if group.setting else group.method
    tested = f"Testing the same weights with {statistics}"
    if reference is None:
        fields: dict[str, Any] = {"model.norm": "layer"}
        if group.norm == OWN_MODEL:
            fields["model.replace_norms"] = True
        yield Finding(
            f"{name} has no finished method without batch norm beside it, so its loss is not "
            f"known. {tested} {regained.as_change(metric)}. To measure the loss:",
            "scores",
            commands.compare([group], {"layer": fields}),
        )
        return

    differences = _other_differences(group, reference)
    caveat = f" The two also differ in: {', '.join(map(names.words, differences))}." * bool(
        differences
    )
    least = _LEAST_POINTS
    if not metric.is_fraction:
        least = _LEAST_SHARE * abs(table.rows[reference][metric.name])
    if not (loss.low > 0 or loss.mean > least):
        yield Finding(
            f"{name} shows no loss to explain: its lead over {reference.method} is "
            f"{(-loss).in_sentence(metric)}.{caveat}",
            "scores",
        )
        return

    text = f"{name} trails {reference.method} by {loss.in_sentence(metric)}"
    change = f"{caveat} {tested} {regained.as_change(metric)}"
    if loss.low <= 0:
        yield Finding(
            f"{text}, which may be chance.{change}. To see whether there is a loss to explain, run "
            "twice as many seeds:",
            "scores",
            commands.compare([group, reference], more_seeds=True),
        )
        return
    back = min(max(regained.mean, 0), loss.mean)
    if back == loss.mean:
        text += f".{change}, which is all of it."
    elif back:
        text += (
            f".{change}, which is {back / loss.mean:.0%} of it. The other "
            f"{leads.amount(metric, loss.mean - back)} stay: they lie in the trained weights."
        )
    else:
        text += f".{change}, so none of it comes back: it lies in the trained weights."
    yield Finding(text, "scores")
    if group.runs[0].config["attack.kind"] == "none":  # No policy is a remedy for an attack.
        yield from _remedies(table, group, reference, by_statistics=back >= loss.mean / 2)


def _remedies(
    table: Table, group: SeedGroup, reference: SeedGroup, by_statistics: bool
) -> Iterator[Finding]:
    """The best other policy among these runs, and the next one to try."""
    tried = [
        other
        for other in table.in_setting(group.setting)
        if other.norm == group.norm
        and _policy(other) != _policy(group)
        and not _other_differences(group, other)
    ]
    gains = {other: leads.paired(other, group) for other in tried if table.is_ranked(other)}
    sentences = [
        f"{other.method}, with another statistics policy, {gain.as_change(table.headline)}."
        for other, gain in sorted(gains.items(), key=lambda item: -item[1].mean)[:2]
        if gain.seeds
    ]
    policies = _FOR_STATISTICS if by_statistics else _FOR_WEIGHTS
    untried = [p for p in policies if p not in map(_policy, [group, *tried]) and _allows(group, p)]
    command, config = "", group.runs[0].config
    if untried:
        what = "the statistics for testing" if by_statistics else "what training normalizes with"
        sentences.append(f"Next, try the policy {untried[0]}, which changes {what}:")
        fields = {"statistics.policy": untried[0]} | policies[untried[0]]
        command = commands.compare([group, reference], {untried[0]: fields})
    elif by_statistics and config["privacy.clip_norm"] and config["privacy.statistics_share"] < 0.5:
        sentences.append("Next, give the statistics a larger share of the privacy budget:")
        command = commands.compare([group, reference], {"half": {"privacy.statistics_share": 0.5}})
    if sentences:
        yield Finding(" ".join(sentences), "scores", command)


def _allows(group: SeedGroup, policy: str) -> bool:
    """Whether a launch would accept the policy with the group's other settings."""
    config = group.runs[0].config
    if config["model.norm"] == "batch_renorm" and policy in _FOR_WEIGHTS:
        return False
    if config["privacy.clip_norm"]:  # Here `pooled` is the same as `average`.
        return policy == "freeze"
    return config["server.aggregator"] == "mean" or policy in ("freeze", "pooled")


def _policy(group: SeedGroup) -> str:
    return group.runs[0].config["statistics.policy"]


def _other_differences(group: SeedGroup, other: SeedGroup) -> list[str]:
    """The fields in which two methods differ, besides their norms and what each was tuned in."""
    ours, theirs = (effective_fields(each.runs[0]) for each in (group, other))
    of_norms = "model.norm", "model.num_groups", "model.replace_norms", "statistics."
    return [
        name
        for name in ours
        if ours[name] != theirs.get(name, ours[name])
        and not name.startswith((*of_norms, "server.average_decay", "privacy.statistics_"))
        and not (name in group.tuned and name in other.tuned)
    ]
