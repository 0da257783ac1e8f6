"""What each figure of curves shows, and how to read it. A new figure is one more entry here."""

from typing import NamedTuple


class Panel(NamedTuple):
    """One metric.

    Attributes:
      source: `metrics`, or the part of the diagnostics' summary: `by_round` or `by_layer`.
      column: its name there.
      title: above the panel.
      unit: the label of the y axis. Fractions are drawn as percent where it has a `%`.
      log: whether a wide range is drawn logarithmically.
      reference: a value to mark with a line.
    """

    source: str
    column: str
    title: str
    unit: str
    log: bool = False
    reference: float | None = None


class Topic(NamedTuple):
    """One figure. Panels without data are left out, and so is a figure without panels."""

    title: str
    reading: str
    panels: list[Panel]


_DEVIATIONS = "distance (deviations)"

# fmt: off
TOPICS = {
    "loss": Topic(
        "Loss",
        "Training loss is taken on each client's own batches as it trains, test loss on the "
        "averaged model. A low training loss beside a high test loss means that the clients fit "
        "their data and their average does not.",
        [
            Panel("metrics", "train/loss", "Local training", "loss", log=True),
            Panel("metrics", "test/loss", "Global model on the test set", "loss", log=True),
            Panel("metrics", "validation/accuracy", "Global model on held-out data",
                  "validation accuracy (%)"),
        ],
    ),
    "clients": Topic(
        "Accuracy per client",
        "Each client is tested on data like its own, with whatever it keeps to itself. That is "
        "another task than the global test, so compare these curves only with each other.",
        [
            Panel("metrics", "clients/accuracy_mean", "Mean over clients", "accuracy (%)"),
            Panel("metrics", "clients/accuracy_worst_tenth", "Worst tenth", "accuracy (%)"),
            Panel("metrics", "clients/accuracy_std", "Spread between clients",
                  "standard deviation (%)"),
        ],
    ),
    "weights": Topic(
        "How the weights move",
        "In front of a norm, a larger |W| changes nothing but the effective learning rate, which "
        "falls. A layer that stays near its start leaves the clients little to disagree on.",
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
        "the first term vanish, up to epsilon and rounding. It speaks only of the filled points: "
        "plain SGD on a scale-invariant layer.",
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
        "training, in units of the layer's own deviation. The probe batch is the same for all, so "
        "shift there is the models' drift; own data adds how the data differ.",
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
        "The share of the average that the weakest client has, over the share that its examples "
        "entitle it to. At 1 every client counts in full; near 0, one is drowned out by clients "
        "with longer vectors. Mind the scale of the axis.",
        [
            Panel("by_round", "weight_share", "In the averaged weights", "smallest share / due",
                  reference=1),
            Panel("by_round", "update_share", "In the averaged update", "smallest share / due",
                  reference=1),
        ],
    ),
    "statistics": Topic(
        "Do batch norm's statistics fit the averaged model?",
        "How far the server's running statistics lie from the true ones of the averaged weights, "
        "in units of the true deviation. A gap that stays means that testing normalizes wrongly; "
        "the policy recompute closes it.",
        [
            Panel("by_round", "norms/statistics_mean_gap", "Means", _DEVIATIONS, reference=0),
            Panel("by_round", "norms/statistics_std_gap", "Deviations", _DEVIATIONS, reference=0),
        ],
    ),
}
# fmt: on
