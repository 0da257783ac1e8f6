"""Says which method wins in a setting, if the seeds can tell, and which are level otherwise."""

import math
from typing import NamedTuple

from normfed.report import leads
from normfed.report.grouping import SeedGroup, fingerprint
from normfed.report.leads import Lead
from normfed.report.names import listed
from normfed.report.scores import Table

_MOST_SETTINGS = 6


class Verdict(NamedTuple):
    """How the methods of one setting compare.

    Attributes:
      front: the one with the best validation score, or without a validation split the best test
        score. It is only the candidate whose leads are tested.
      leads: its lead on the test set over each of the others.
    """

    front: SeedGroup
    leads: dict[SeedGroup, Lead]

    @property
    def winner(self) -> SeedGroup | None:
        """The front, if the interval of its lead over every other method lies above zero."""
        return self.front if all(lead.low > 0 for lead in self.leads.values()) else None


def judge(table: Table, setting: str) -> Verdict | None:
    """None unless at least two of the setting's methods have finished, all on the same data."""
    ranked = [group for group in table.in_setting(setting) if table.is_ranked(group)]
    if len(ranked) < 2 or len({fingerprint(group.runs[0], "data") for group in ranked}) > 1:
        return None
    column = f"validation_{table.headline.name}"
    if any(math.isnan(table.rows[group][column]) for group in ranked):
        column = table.headline.name
    front = max(ranked, key=lambda group: table.headline.sign * table.rows[group][column])
    return Verdict(front, {g: leads.paired(front, g) for g in ranked if g is not front})


def headlines(table: Table) -> list[str]:
    """A verdict in words for each setting that has one."""
    verdicts = {name: verdict for name in table.settings if (verdict := judge(table, name))}
    if verdicts and all(lead.seeds < 2 for v in verdicts.values() for lead in v.leads.values()):
        return [
            "No winner is named: one seed cannot tell a lead from chance. Add --sweep=seed=0,1,2."
        ]
    lines = [
        (f"With {setting}: " if setting else "") + _in_words(table, setting, verdict)
        for setting, verdict in verdicts.items()
    ]
    if len(lines) > _MOST_SETTINGS:
        rest = len(lines) - _MOST_SETTINGS
        lines[_MOST_SETTINGS:] = [f"In the other {rest} settings, a winner is bold in the table."]
    return lines


def _in_words(table: Table, setting: str, verdict: Verdict) -> str:
    metric, (front, margins) = table.headline, verdict
    behind = sorted((g for g in margins if margins[g].low > 0), key=lambda g: margins[g].mean)
    ahead = [group for group, lead in margins.items() if lead.high < 0]
    unpaired = [group for group, lead in margins.items() if lead.seeds < 2]
    level = [group for group in margins if group not in behind + ahead + unpaired]

    if verdict.winner:
        value = metric.format(table.rows[front][metric.name]) + "%" * metric.is_fraction
        sentences = [f"{front.method} wins, with a test {metric.label} of {value}."]
    elif ahead:
        sentences = [
            f"No clear winner: {front.method} is best on validation, but on the test set "
            f"{ahead[0].method} leads it by {(-margins[ahead[0]]).in_sentence(metric)}."
        ]
    elif level:
        names = listed(group.method for group in [front, *level])
        sentences = [f"No clear winner: {names} are level, as far as these seeds can tell."]
    else:
        sentences = ["No clear winner."]
    if behind:
        others = f", and {listed(g.method for g in behind[1:])} by more" if behind[1:] else ""
        lead = margins[behind[0]].in_sentence(metric)
        subject = "It" if verdict.winner else front.method
        sentences.append(f"{subject} leads {behind[0].method} by {lead}{others}.")
    if unpaired:
        names = listed(group.method for group in unpaired)
        sentences.append(f"{front.method} shares fewer than two seeds with {names}.")
    if unranked := [group for group in table.in_setting(setting) if not table.is_ranked(group)]:
        sentences.append(f"Not ranked: {listed(group.method for group in unranked)}.")
    return " ".join(sentences)
