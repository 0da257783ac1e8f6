"""What a tuning's trials score on validation data, and whether its range was wide enough."""

import math
from collections.abc import Sequence

from normfed.config.fields import FIELDS
from normfed.metric import scored
from normfed.report.words import printable
from normfed.workdir.runs import Run


def validation_scores(trials: Sequence[Run]) -> list[float]:
    """What tuning chooses by. It is NaN for a run that has not finished, which therefore loses."""
    source = f"validation/{trials[0].headline.name}"
    finished = [run for run in trials if run.state == "finished"]
    # The decay of the server's average shows in no other score. Clients that keep layers use models
    # of their own, by which all trials are judged if all have logged them.
    tunes_decay = "server.average_decay" in trials[0].tuned
    if not tunes_decay and all(f"{source}_clients" in run.metrics for run in finished):
        source += "_clients"

    def score(run: Run) -> float:
        is_averaged = tunes_decay and f"{source}_averaged" in run.metrics
        return float(scored(run.metric(source + "_averaged" * is_averaged)).mean())

    return [score(run) if run.state == "finished" else math.nan for run in trials]


def edge_warnings(winner: Run, rivals: Sequence[Run] = ()) -> list[str]:
    """A sentence for each number that won as the lowest or the highest of those tried."""
    if not winner.part or winner.state == "diverged":
        return []
    warnings = []
    for field, value in winner.tuned.items():
        values = [*winner.part.candidates[field], *(run.tuned.get(field) for run in rivals)]
        tried = {each for each in values if isinstance(each, int | float)}
        least = FIELDS[field].least if field in FIELDS else 0
        is_edge = len(tried) > 1 and value in (min(tried), max(tried))
        if is_edge and value != least and not isinstance(value, bool):
            edge, beyond = ("lowest", "lower") if value == min(tried) else ("highest", "higher")
            warnings.append(
                f"{printable(field)}={value:g} is at the edge of its range: it is the {edge} value "
                f"of --tune. Launch again with these values and a {beyond} one; finished runs are "
                "not repeated."
            )
    return warnings
