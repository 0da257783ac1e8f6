"""What each figure of curves shows, and how to read it. To add a figure, add to `DIAGNOSTICS`."""

from collections.abc import Sequence
from typing import NamedTuple

from normfed.metric import Metric
from normfed.report.words import axis, capitalized

X_LABELS = {
    "metrics": "round",
    "by_class": "class (mean over the scored rounds)",
    "by_round": "round (mean over layers)",
    "by_layer": "layer, as last measured",
}


class Panel(NamedTuple):
    """One metric in a figure.

    Attributes:
      source: `metrics`; `by_class`, for a metric with a value for each class; or for a diagnostic
        the part of `CohortMeans`: `by_round` or `by_layer`.
      column: the metric's name in that source.
      title: the text above the panel.
      unit: the label of the y axis.
      log: whether a wide range is drawn logarithmically.
      reference: a value to mark with a line.
      scale: the factor from a logged value to a drawn one.
    """

    source: str
    column: str
    title: str
    unit: str
    log: bool = False
    reference: float | None = None
    scale: int = 1


class Topic(NamedTuple):
    """One figure. Panels without data are left out, and so is a figure without panels."""

    title: str
    caption: str
    panels: list[Panel]


def of_scores(metrics: Sequence[Metric]) -> dict[str, Topic]:
    """The figures that follow the task's metrics, of which the first is the headline."""
    headline, *others = metrics

    def of_headline(column: str, title: str, unit: str) -> Panel:
        return Panel("metrics", column.format(headline.name), title, unit, scale=headline.scale)

    def of_other(metric: Metric) -> Panel:
        source, title = "by_class" if metric.by_class else "metrics", metric.label
        column, unit = f"test/{metric.name}", axis(metric)
        return Panel(source, column, capitalized(title), unit, scale=metric.scale)

    own, validation = axis(headline), axis(headline, "validation")
    spread = axis(headline._replace(label="standard deviation"))
    return {
        "loss": Topic(
            "Loss",
            "Training loss is taken on each client's own batches as it trains, test loss on the "
            "global model. A low training loss beside a high test loss means that the clients "
            "fit their data and their average does not.",
            [
                Panel("metrics", "train/loss", "Local training", "loss", log=True),
                Panel("metrics", "test/loss", "Global model on the test set", "loss", log=True),
                of_headline("validation/{}", "Global model on held-out data", validation),
            ],
        ),
        "other_scores": Topic(
            "The task's other scores",
            "All are of the global model on the test set. One number can hide a class or a kind "
            "of error on which the model fails.",
            [of_other(metric) for metric in others],
        ),
        "clients": Topic(
            f"{capitalized(headline.label)} per client",
            "Each client is tested on data like its own, with whatever it keeps to itself. That "
            "is another task than the global test, so compare these curves only with each other.",
            [
                of_headline("clients/{}_mean", "Mean over clients", own),
                of_headline("clients/{}_worst_tenth", "Worst tenth", own),
                of_headline("clients/{}_std", "Spread between clients", spread),
            ],
        ),
    }


_DEVIATIONS = "distance (deviations)"

# fmt: off
DIAGNOSTICS = {
    "weights": Topic(
        "How the weights move",
        "In a layer that feeds a norm, a larger |W| leaves the output unchanged and only lowers "
        "the effective learning rate. If a layer stays near its initial weights, the clients' "
        "copies of it cannot differ much. The effective learning rate is the median over layers.",
        [
            Panel("by_round", "weight_norm", "Kernel norm", "|kernel|", log=True),
            Panel("by_round", "update_norm", "A round's local update", "|update|", log=True),
            Panel("by_round", "effective_learning_rate", "Effective learning rate", "lr / |W|²",
                  log=True),
            Panel("by_layer", "weight_norm", "Kernel norm", "|kernel|", log=True),
            Panel("by_layer", "bias_norm", "Bias norm", "|bias|", log=True),
            Panel("by_layer", "init_distance", "Distance from initialization", "|W - W₀|",
                  log=True),
        ],
    ),
    "orthogonality": Topic(
        "Is the gradient orthogonal to the weights?",
        "A step D grows |W|² by 2⟨W, D⟩ + |D|². The orthogonality lemma says that the cosine and "
        "the first term vanish, up to epsilon and rounding. It applies to the filled points, "
        "which are layers known to be scale-invariant and trained with plain SGD.",
        [
            Panel("by_layer", "gradient_cosine", "Cosine of weights and gradient", "|cosine|",
                  log=True),
            Panel("by_layer", "growth_inner", "First term of the growth", "|2⟨W, D⟩| in a round",
                  log=True),
            Panel("by_layer", "growth_square", "Second term of the growth", "|D|² in a round",
                  log=True),
        ],
    ),
    "shift": Topic(
        "External covariate shift",
        "How far a client's per-channel output statistics lie from the cohort's after local "
        "training, in units of the layer's own standard deviation. The probe batch is the same for "
        "all clients, so a shift there means that their models have drifted apart. The shift on "
        "a client's own data also includes the difference between the clients' data.",
        [
            Panel("by_layer", "probe_mean_shift", "Means, on the probe batch", _DEVIATIONS),
            Panel("by_layer", "probe_std_shift", "Deviations, on the probe batch", _DEVIATIONS),
            Panel("by_round", "probe_mean_shift", "Means on the probe, weight layers", _DEVIATIONS),
            Panel("by_layer", "own_mean_shift", "Means, on own data", _DEVIATIONS),
            Panel("by_layer", "own_std_shift", "Deviations, on own data", _DEVIATIONS),
            Panel("by_round", "norms/probe_mean_shift", "Means on the probe, after the norms",
                  _DEVIATIONS),
        ],
    ),
    "obliteration": Topic(
        "Obliteration",
        "A client's relative share is its share of the averaged vector, divided by its share of "
        "the examples. The figure shows the smallest in each round. At 1 every client counts in "
        "full. Near 0, one is drowned out by clients with longer vectors. Note that the axis may "
        "span only a narrow range.",
        [
            Panel("by_round", "weight_share", "In the averaged weights", "smallest relative share",
                  reference=1),
            Panel("by_round", "update_share", "In the averaged update", "smallest relative share",
                  reference=1),
        ],
    ),
    "statistics": Topic(
        "Do batch norm's statistics fit the averaged model?",
        "How far the server's running statistics lie from the true ones of the averaged weights, "
        "in units of the true standard deviation. A lasting gap means that the model is tested "
        "with the wrong statistics. A policy that measures them anew after averaging closes it.",
        [
            Panel("by_round", "norms/statistics_mean_gap", "Means", _DEVIATIONS, reference=0),
            Panel("by_round", "norms/statistics_std_gap", "Deviations", _DEVIATIONS, reference=0),
        ],
    ),
    "faults": Topic(
        "The faulty clients' uploads",
        "A distance is that from the honest clients' mean, in units of their own distance from it. "
        "Near 1, a faulty upload hides among the honest ones. A cosine of -1 pushes the model "
        "straight back. An upload of NaN has neither, and shows only in the count.",
        [
            Panel("metrics", "attack/clients", "Faulty clients in the cohort", "clients"),
            Panel("by_round", "faulty/upload_distance", "Updates", "distance", log=True,
                  reference=1),
            Panel("by_round", "faulty/upload_cosine", "Updates against the honest mean", "cosine",
                  reference=0),
            Panel("by_round", "faulty/upload_mean_distance", "Running means", "distance", log=True,
                  reference=1),
            Panel("by_round", "faulty/upload_var_distance", "Running variances", "distance",
                  log=True, reference=1),
        ],
    ),
}
# fmt: on
