"""Every config field: its default, its meaning and its valid values."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from normfed import data, models
from normfed.federated.optimizers import SERVER_OPTIMIZERS
from normfed.federated.policies import POLICIES


@dataclasses.dataclass(frozen=True)
class Field:
    """A config field. One whose default is None also takes None.

    Attributes:
      default: its value in `default_config`.
      meaning: for `--list_fields`.
      kind: the type; needed only where the default is None.
      choices: the valid names, if there is a list.
      least: the smallest valid number.
      below: the bound that numbers stay under.
      free: whether it may change when a run resumes, because training does not depend on it.
    """

    default: Any
    meaning: str
    kind: type | None = None
    choices: Collection[str] = ()
    least: float = 0
    below: float = math.inf
    free: bool = False


# fmt: off
FIELDS = {
    "seed": Field(0, "Decides the partition, initial weights, cohorts and batches.", below=2**31),
    "rounds": Field(40, "Rounds to train; 0 saves the initial model. Raise it to extend a run.",
                    below=2**31, free=True),
    "eval_every": Field(2, "Rounds between evaluations; 0 for only the last round.", free=True),
    "checkpoint_every": Field(100, "Rounds between checkpoints; 0 for only the last.", free=True),
    "initial_variables": Field("", "A model.msgpack to start from, in place of a random model.",
                               free=True),  # the content is compared, as it is for the data

    "data.name": Field("digits", "digits, a TFDS name, or the path of an .npz, a folder of IDX "
                       "files or a folder of class folders.", free=True),
    "data.directory": Field("", "TFDS's data directory; by default its own.", free=True),
    "data.train_split": Field("", "The TFDS split to train on; by default train.", free=True),
    "data.test_split": Field("", "The TFDS split to test on; by default test.", free=True),
    "data.client_feature": Field("", "The TFDS feature that holds the client id.", free=True),
    "data.channel_axis": Field(None, "The arrays' channel axis; by default judged from the shape.",
                               int, least=-4, below=4, free=True),
    "data.scaling": Field("symmetric", "How inputs are scaled.", choices=data.SCALINGS),
    "data.crop_padding": Field(0, "Augment with random crops from this many reflected pixels."),
    "data.flip": Field(False, "Augment with random left-right flips."),
    "data.validation_fraction": Field(0.0, "Share of the training split held out to choose "
                                      "settings on.", below=1),

    "partition.kind": Field("classes", "How examples are dealt out.", choices=data.PARTITIONS),
    "partition.num_clients": Field(10, "Clients in all. natural ignores it.", least=1),
    "partition.classes_per_client": Field(2, "Shards a client gets under classes and shards.",
                                          least=1),
    "partition.examples_per_class": Field(0, "Examples in a shard; 0 uses all the data."),
    "partition.alpha": Field(0.5, "Concentration of dirichlet and quantity; small is skewed."),
    "partition.min_examples": Field(0, "The fewest examples that a client may have."),
    "partition.feature_shift": Field("none", "What differs in how each client sees its images.",
                                     choices=data.FEATURE_SHIFTS),
    "partition.shift_strength": Field(0.5, "The largest feature shift."),
    "partition.centralized": Field(False, "Join all the clients' examples on one client."),

    "model.name": Field("small_cnn", "A built-in model, or your own as package.module:name or "
                        "file.py:name.", choices=models.MODELS),
    "model.norm": Field("batch", "The normalization.", choices=models.NORMS),
    "model.norm_momentum": Field(None, "Share of the running statistics that a step keeps; by "
                                 "default 0.9.", float, below=1),
    "model.norm_epsilon": Field(None, "Added to the variance; by default 1e-5.", float),
    "model.num_groups": Field(None, "Group norm's groups; by default the model's own.", int,
                              least=1),

    "client.epochs": Field(1, "Passes over its examples that a client makes in a round.", least=1),
    "client.batch_size": Field(16, "Examples in a local step; 0 for all of the client's."),
    "client.learning_rate": Field(0.05, "Of the clients' SGD."),
    "client.momentum": Field(0.0, "Of the clients' SGD; it starts afresh every round.", below=1),
    "client.weight_decay": Field(0.0, "Times each parameter, added to its gradient."),
    "client.clip_norm": Field(0.0, "The largest norm of a local gradient; 0 for no clipping."),
    "client.schedule": Field("constant", "How the learning rate falls over the rounds.",
                             choices=("constant", "step", "exponential", "cosine")),
    "client.decay_rounds": Field(0, "Rounds in which step and exponential fall by decay_rate, and "
                                 "cosine to zero; 0 for the rounds of the first launch."),
    "client.decay_rate": Field(0.5, "The factor of step and exponential."),
    "client.correction": Field("none", "What is added to each local gradient.",
                               choices=("none", "fedprox", "scaffold")),
    "client.proximal_mu": Field(0.01, "FedProx's pull toward the server's weights."),

    "server.clients_per_round": Field(0, "The cohort's size; 0 for all clients."),
    "server.optimizer": Field("sgd", "Steps along the mean update. sgd at 1.0 is FedAvg.",
                              choices=SERVER_OPTIMIZERS),
    "server.learning_rate": Field(1.0, "Of the server optimizer. Adaptive ones want about 0.01."),
    "server.momentum": Field(0.9, "Of momentum, adam and yogi.", below=1),
    "server.beta2": Field(0.99, "Second-moment decay of adam and yogi.", below=1),
    "server.epsilon": Field(1e-3, "Of adam, yogi and adagrad."),

    "statistics.policy": Field("average", "How batch norm's statistics are handled.",
                               choices=POLICIES),
    "statistics.freeze_round": Field(0, "The first frozen round of freeze; 0 for half-way through "
                                     "the first launch."),
    "statistics.hybrid_rate": Field(0.002, "How far a round moves hybrid's global statistics.",
                                    below=1),

    "evaluation.batch_size": Field(128, "Matters where a norm uses the test batch's statistics.",
                                   least=1),
    "evaluation.clients": Field(100, "The most clients that are scored on their own test data; a "
                                "fixed sample if there are more.", free=True),
    "evaluation.examples_per_client": Field(100, "Test examples drawn for such a client.",
                                            least=1),

    "diagnostics.every": Field(20, "Rounds between the costly diagnostics, which the first and "
                               "last round also take; 0 for never.", free=True),
    "diagnostics.probe_size": Field(128, "Examples in the batch that clients are compared on.",
                                    least=1),

    "compute.dtype": Field("float32", "What layers compute in. Weights and statistics stay "
                           "float32.", choices=("float32", "bfloat16")),
    "compute.clients_in_flight": Field(0, "Clients that a device vectorizes; 0 for one on CPU and "
                                       "as many as fit on an accelerator.", free=True),
}
# fmt: on
