"""What a score is called, which way is better, how it is written, and which rounds make it.

A task declares its metrics, and a run records them. This module needs no JAX, so that the report
ranks and labels the scores of any task, also a plug-in's, from the run's files alone.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, SupportsFloat

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


class Metric(NamedTuple):
    """One score of a task.

    Attributes:
      name: its name in `metrics.jsonl`, after `test/`, and in `table.csv`.
      label: its name in the middle of a sentence, such as `mean IoU`.
      higher_is_better: false for an error.
      unit: `%` for a fraction, which is logged as it is and shown in percent. Any other text is
        printed as the unit.
      by_class: whether it has one value for each class, which is logged as `test/NAME/CLASS`.
    """

    name: str
    label: str
    higher_is_better: bool = True
    unit: str = "%"
    by_class: bool = False

    @property
    def sign(self) -> int:
        """Multiplying a score by this makes higher better."""
        return 1 if self.higher_is_better else -1

    @property
    def is_fraction(self) -> bool:
        return self.unit == "%"

    @property
    def scale(self) -> int:
        """The factor from a logged value to a shown one."""
        return 100 if self.is_fraction else 1

    def format(self, value: float, deviation: float = math.nan) -> str:
        """Percent to two decimals and anything else to four digits, without the unit."""
        if self.is_fraction:
            form = ".2f"
        elif 1e-4 <= abs(value) < 1e7:
            form = f".{max(3 - math.floor(math.log10(abs(value))), 0)}f"
        else:
            form = ".4g"
        spread = "" if math.isnan(deviation) else f" ± {self.scale * deviation:{form}}"
        return f"{self.scale * value:{form}}{spread}"


ACCURACY = Metric("accuracy", "accuracy")
AUROC = Metric("auroc", "AUROC")
AUPRC = Metric("auprc", "average precision")
CALIBRATION_ERROR = Metric("calibration_error", "calibration error", higher_is_better=False)


def over_clients(metric: Metric, scores: Iterable[SupportsFloat]) -> dict[str, float]:
    """A client whose score is not defined, such as an AUROC with one class, is left out."""
    defined = np.array([score for score in scores if not math.isnan(score)])
    if not len(defined):
        return {}
    worst_first = metric.sign * np.sort(metric.sign * defined)
    return {
        "mean": worst_first.mean(),
        "worst_tenth": worst_first[: math.ceil(len(defined) / 10)].mean(),
        "std": worst_first.std(),
    }


def scored_rounds(rounds: int) -> range:
    """The rounds whose mean is a run's score: up to ten, spread over the last fifth of the run.

    >>> list(scored_rounds(60))
    [48, 52, 56, 60]
    """
    spacing = max(4, rounds // 50)
    count = min(10, rounds // (5 * spacing) + 1)
    return range(rounds - (count - 1) * spacing, rounds + 1, spacing)


def scored_evaluations(evaluated: Iterable[int]) -> list[int]:
    """For each scored round of a run that was evaluated in these rounds, the nearest of them.

    The run counts as ending with its last evaluation. Of two that are as near, the later is taken.
    """
    latest_first = sorted(evaluated, reverse=True)
    wanted = scored_rounds(latest_first[0]) if latest_first else ()
    return [min(latest_first, key=lambda round: abs(round - each)) for each in wanted]


def scored(curve: "pd.Series") -> "pd.Series":
    """The values of a curve by round whose mean is its score."""
    return curve.loc[scored_evaluations(curve.dropna().index)]
