"""Says how far the methods' probabilities can be trusted."""

import pandas as pd

from normfed.metric import CALIBRATION_ERROR as METRIC
from normfed.report import scores
from normfed.report.words import score_text


def sentence(runs: pd.DataFrame) -> str:
    """Compares the best and the worst global model, in the setting where they differ most."""
    if METRIC not in runs.metrics.iloc[0]:
        return ""
    table = scores.summarize(runs)
    if (errors := table[METRIC.name][table.ranked].dropna()).empty:
        return ""
    by_setting = [own for _, own in errors.groupby(table.setting[errors.index].to_numpy())]
    errors = max(by_setting, key=lambda own: own.max() - own.min()).sort_values()
    best, worst = errors.index[[0, -1]]
    text = (
        "The calibration error, by which predicted probabilities miss the observed frequencies, is "
        f"{score_text(METRIC, errors[best])} for {best}"
    )
    if best == worst:
        return f"{text}."
    text += f" and {score_text(METRIC, errors[worst])} for {worst}"
    seeds = scores.by_seed(runs, METRIC.name)
    gap = scores.interval(seeds[worst] - seeds[best])
    if gap.seeds and table.fingerprint[best] == table.fingerprint[worst]:
        text += f", a difference of {gap.in_sentence(METRIC)}"
    return f"{text}." + " The other methods lie between." * (len(errors) > 2)
