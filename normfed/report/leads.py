"""One method's lead over another, with an interval over the seeds that both were run with.

A seed gives every method the same partition, cohorts and batches. So the differences are taken seed
by seed, and what a seed does to both methods alike drops out.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from normfed.metric import Metric
from normfed.report.grouping import SeedGroup, fingerprint
from normfed.report.run_scores import score_of


class Lead(NamedTuple):
    """A difference of scores, signed so that more is better.

    Attributes:
      mean: its mean over the seeds; NaN without any.
      low: the lower end of Student's 95% interval for that mean; NaN with fewer than two seeds.
      high: the upper end.
      seeds: the number of seeds that finished for both methods.
    """

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    seeds: int = 0

    def __neg__(self) -> "Lead":
        return Lead(-self.mean, -self.high, -self.low, self.seeds)

    def in_cell(self, metric: Metric) -> str:
        """Such as `+2.10 [0.90, 3.30]`."""
        text = f"{'+' if self.mean > 0 else ''}{metric.format(self.mean + 0.0)}"
        return text if self.seeds < 2 else f"{text} [{self._ends(metric, ', ')}]"

    def in_sentence(self, metric: Metric) -> str:
        """Such as `2.10 points (95% interval 0.90 to 3.30)`."""
        basis = "one seed" if self.seeds < 2 else f"95% interval {self._ends(metric, ' to ')}"
        return f"{amount(metric, self.mean)} ({basis})"

    def as_change(self, metric: Metric) -> str:
        """Such as `gains 2.10 points (one seed)`, or `loses` if it is negative."""
        if self.mean < 0:
            return f"loses {(-self).in_sentence(metric)}"
        return f"gains {self.in_sentence(metric)}"

    def _ends(self, metric: Metric, separator: str) -> str:
        return separator.join(metric.format(end + 0.0) for end in (self.low, self.high))


def amount(metric: Metric, difference: float) -> str:
    """A difference of scores as text. One of percentages is in points."""
    return metric.format(difference + 0.0) + (" points" if metric.is_fraction else "")


def paired(group: SeedGroup, other: SeedGroup, suffix: str = "", other_suffix: str = "") -> Lead:
    """The lead in the test score. A suffix such as `_averaged` picks another form of that score."""
    first = group.runs[0]
    if fingerprint(first, "data") != fingerprint(other.runs[0], "data"):
        return Lead()
    source = f"test/{first.headline.name}"
    ours, theirs = (
        {run.config["seed"]: score_of(run, source + ending) for run in g.runs_that_are("finished")}
        for g, ending in ((group, suffix), (other, other_suffix))
    )
    differences = np.array([ours[seed] - theirs[seed] for seed in ours if seed in theirs])
    differences = first.headline.sign * differences[~np.isnan(differences)]
    count = len(differences)
    if count < 2:
        return Lead(float(differences[0]), seeds=1) if count else Lead()
    # `stdtrit` is the quantile function of `scipy.stats.t`, which takes a second to import.
    half_width = special.stdtrit(count - 1, 0.975) * differences.std(ddof=1) / math.sqrt(count)
    mean = float(differences.mean())
    return Lead(mean, mean - float(half_width), mean + float(half_width), count)
