"""The config fields that belong to no single method: their defaults, meanings and valid values.

A method's own fields come from its factory; see `normfed.methods`. This module needs no JAX, so
that a reader of workdirs can fill in the fields that an older run lacks.
"""

import dataclasses
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class Field:
    """A config field. One whose default is None also takes None.

    Attributes:
      default: its value in `default_config`.
      meaning: the text that `--list_fields` shows.
      kind: the type; needed only where the default is None.
      least: the smallest valid number.
      below: the bound that numbers stay under.
      may_change: whether a resumed run may change it. Training either does not depend on such a
        field, or only through content that is compared by its fingerprint.
      traced: whether the compiled round takes the value as an argument, so that runs which differ
        only in it share their compilation. Zero stays a constant, as it turns work off.
    """

    default: Any
    meaning: str
    kind: type | None = None
    least: float = 0
    below: float = math.inf
    may_change: bool = False
    traced: bool = False


# fmt: off
FIELDS = {
    "seed": Field(0, "Decides the partition, initial weights, cohorts and batches.", below=2**31),
    "rounds": Field(40, "Rounds to train; 0 saves the initial model. Raise it to extend a run.",
                    below=2**31, may_change=True),
    "eval_every": Field(2, "Rounds between evaluations; 0 for only the last round.",
                        may_change=True),
    "checkpoint_every": Field(100, "Rounds between checkpoints; 0 for only the last round.",
                              may_change=True),
    "initial_variables": Field("", "A model.msgpack to start from, in place of a random model.",
                               may_change=True),

    "data.name": Field("digits", "digits, a TFDS name, or the path of a table, an .npz, or a "
                       "folder of IDX files, class folders or LEAF's files.", may_change=True),
    "data.directory": Field("", "TFDS's data directory; by default its own.", may_change=True),
    "data.train_split": Field("", "The TFDS split to train on; by default train.", may_change=True),
    "data.test_split": Field("", "The TFDS split to test on; by default test.", may_change=True),
    "data.target": Field("", "A table's column to predict; for next_token, the one with the text.",
                         may_change=True),
    "data.client_feature": Field("", "The TFDS feature, or a table's comma-separated columns, that "
                                 "name the client; for IDX files, writer.", may_change=True),
    "data.sequence_length": Field(80, "The tokens in a row of text.", least=2, below=2**16 + 1),
    "data.resize": Field(0, "The side that images are resized to; 0 leaves them as they are.",
                         below=2049),
    "data.channel_axis": Field(None, "The arrays' channel axis; by default judged from the shape.",
                               int, least=-4, below=4, may_change=True),
    "data.scaling": Field("symmetric", "How inputs are scaled."),
    "data.crop_padding": Field(0, "Augment with random crops, after padding each image with this "
                               "many reflected pixels; at most 1,000.", below=1_001),
    "data.flip": Field(False, "Augment with random left-right flips."),
    "data.validation_fraction": Field(0.0, "The share of the training split that is held out to "
                                      "choose settings on.", below=1),

    "task.kind": Field("classification", "What the model predicts, and how that is scored."),

    "partition.kind": Field("classes", "How the examples are divided among the clients."),
    "partition.num_clients": Field(10, "The number of clients. The partition natural takes it from "
                                   "the data instead.", least=1),
    "partition.classes_per_client": Field(2, "The shards that a client gets under the partitions "
                                          "classes and shards.", least=1),
    "partition.examples_per_class": Field(0, "The examples in a shard; 0 uses all the data."),
    "partition.alpha": Field(0.5, "The concentration of the partitions dirichlet and quantity. "
                             "Smaller is more skewed."),
    "partition.min_examples": Field(0, "The fewest examples that a client may have."),
    "partition.feature_shift": Field("none", "What differs in how each client sees its images."),
    "partition.shift_strength": Field(0.5, "The largest feature shift that a client can draw."),
    "partition.centralized": Field(False, "Join all the clients' examples on one client."),

    "model.name": Field("small_cnn", "A built-in model, or your own as package.module:name or "
                        "file.py:name."),
    "model.norm": Field("batch", "The normalization."),
    "model.replace_norms": Field(False, "Whether every norm layer of your own model becomes "
                                 "model.norm."),
    "model.pretrained": Field("", "timm's weights for resnet18 or vit: a Hugging Face name, a "
                              "folder or a .safetensors file.", may_change=True),
    "model.trainable": Field("", "The parameters that train, comma-separated: norms, head, or "
                             "patterns of paths such as conv8_*. By default all."),
    "model.private": Field("", "Likewise, the layers that each client keeps to itself, besides "
                           "what the statistics policy has it keep."),
    "model.norm_momentum": Field(None, "The share of the running statistics that a step keeps; by "
                                 "default 0.9.", float, below=1),
    "model.norm_epsilon": Field(None, "Added to the variance; by default 1e-5.", float),
    "model.num_groups": Field(None, "Group norm's groups; by default the model's own.", int,
                              least=1),

    "client.epochs": Field(1, "The passes over its examples that a client makes in a round; at "
                           "most 10,000.", least=1, below=10_001),
    "client.batch_size": Field(16, "The examples in a local step; 0 for all of the client's."),
    "client.max_steps": Field(0, "The most local steps in a round; 0 for no limit.", below=2**31),
    "client.failure_rate": Field(0.0, "The chance that a sampled client sends nothing.", below=1),
    "client.optimizer": Field("sgd", "The clients' optimizer. It starts afresh every round."),
    "client.learning_rate": Field(0.05, "The clients' learning rate. adam and adamw need about "
                                  "0.001.", traced=True),
    "client.momentum": Field(0.0, "The momentum of the clients' SGD.", below=1, traced=True),
    "client.weight_decay": Field(0.0, "Each parameter times this is added to its gradient, or "
                                 "under adamw to its step.", traced=True),
    "client.decay_norms": Field(True, "Whether weight decay also shrinks the norms' parameters and "
                                "the biases."),
    "client.clip_norm": Field(0.0, "The largest norm of a local gradient; 0 for no clipping.",
                              traced=True),
    "client.schedule": Field("constant", "How the learning rate falls over the rounds."),
    "client.decay_rounds": Field(0, "The rounds in which step and exponential fall by decay_rate, "
                                 "and cosine falls to zero; 0 for the rounds of the first launch."),
    "client.decay_rate": Field(0.5, "The factor by which the schedules step and exponential fall."),
    "client.correction": Field("none", "What is added to each local gradient."),

    "server.clients_per_round": Field(0, "The cohort's size; 0 for all clients."),
    "server.aggregator": Field("mean", "How the server combines the clients' uploads."),
    "server.optimizer": Field("sgd", "The optimizer that steps along the aggregated update. sgd at "
                              "a learning rate of 1.0 is FedAvg."),
    "server.learning_rate": Field(1.0, "The learning rate of the server optimizer. The adaptive "
                                  "ones need about 0.01.", traced=True),
    "server.momentum": Field(0.9, "The first-moment decay of momentum, adam and yogi.", below=1,
                             traced=True),
    "server.beta2": Field(0.99, "The second-moment decay of adam and yogi.", below=1, traced=True),
    "server.epsilon": Field(1e-3, "Added to the denominator of adam, yogi and adagrad.",
                            traced=True),
    "server.average_decay": Field(0.0, "Also evaluate a moving average of the global model, of "
                                  "which each round keeps this share, such as 0.9; 0 for none.",
                                  below=1, traced=True),

    "statistics.policy": Field("average", "How batch norm's statistics are handled."),

    "compression.kind": Field("none", "What a client does to its upload before sending it."),

    "privacy.clip_norm": Field(0.0, "The largest norm of a client's update, under user-level "
                               "differential privacy; 0 for no privacy.", traced=True),
    "privacy.noise_multiplier": Field(0.0, "The noise's deviation over the clip norm. Give this or "
                                      "privacy.epsilon.", traced=True),
    "privacy.epsilon": Field(None, "What the first launch's rounds may spend, from which the noise "
                             "follows.", float, traced=True),
    "privacy.delta": Field(1e-5, "The delta of (epsilon, delta)-privacy.", below=1),
    "privacy.statistics_clip_norm": Field(1.0, "The largest norm of a client's change to all of "
                                          "batch norm's statistics, in units of each channel's "
                                          "deviation and variance.", traced=True),
    "privacy.statistics_share": Field(0.1, "The share of each round's privacy budget that batch "
                                      "norm's statistics get.", below=1, traced=True),

    "attack.kind": Field("none", "What the faulty clients do."),
    "attack.fraction": Field(0.1, "The share of all clients that are faulty."),
    "attack.target": Field("both", "Which part of their upload they forge."),

    "evaluation.batch_size": Field(128, "The examples in a test batch. It changes a score only "
                                   "where a norm uses the test batch's statistics.", least=1),
    "evaluation.clients": Field(100, "The most clients that are scored on their own test data; a "
                                "fixed sample if there are more.", may_change=True),
    "evaluation.examples_per_client": Field(100, "The test examples drawn for each such client; at "
                                            "most 100,000.", least=1, below=100_001),

    "diagnostics.every": Field(20, "Rounds between the costly diagnostics, which the first and "
                               "last round also take; 0 for never.", may_change=True),
    "diagnostics.probe_size": Field(128, "The examples in the batch that clients are compared on.",
                                    least=1),

    "compute.dtype": Field("float32", "The type that layers compute in. Weights and statistics "
                           "stay float32."),
    "compute.precision": Field("default", "The precision of the model's float32 products on an "
                               "accelerator. default is TF32 on a recent GPU and bfloat16 on a "
                               "TPU; highest is full float32, as on a CPU."),
    "compute.stream": Field(None, "Whether the data stays on the host, from where each round takes "
                            "its cohort's examples; by default if it is large.", bool,
                            may_change=True),
    "compute.clients_in_flight": Field(0, "The clients that a device trains at once; 0 for one on "
                                       "CPU and as many as fit on an accelerator.",
                                       may_change=True),
}
# fmt: on
