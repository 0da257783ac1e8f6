"""The score by which a tuned value wins, and the warning that a range was too narrow."""

import math

from normfed.config.fields import FIELDS
from normfed.report.names import printable
from normfed.report.run_scores import score
from normfed.workdir.runs import Run


def validation_score(run: Run) -> float:
    """It is NaN for a run that has not finished, which therefore loses."""
    if run.state != "finished":
        return math.nan
    # The decay of the server's average shows in no other score.
    averaged = run.part and "server.average_decay" in run.part.values
    source = f"validation/{run.headline.name}"
    values = run.metric(f"{source}_averaged") if averaged else []
    return score(values if len(values) else run.metric(source))


def edge_warnings(winner: Run) -> list[str]:
    """A sentence for each number that won as the lowest or the highest of those tried."""
    if not winner.part or winner.state == "diverged":
        return []
    warnings = []
    for field, value in winner.part.values.items():
        tried = [each for each in winner.part.candidates[field] if type(each) in (int, float)]
        least = FIELDS[field].least if field in FIELDS else 0
        if len(tried) > 1 and value in (min(tried), max(tried)) and value != least:
            edge, beyond = ("lowest", "lower") if value == min(tried) else ("highest", "higher")
            warnings.append(
                f"{printable(field)}={value:g} is at the edge of its range: it is the {edge} value "
                f"of --tune. Launch again with these values and a {beyond} one; finished runs are "
                "not repeated."
            )
    return warnings
