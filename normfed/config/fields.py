"""The config fields that belong to no single method: their types, defaults and meanings.

A method's own fields come from its factory; see `methods.py`. This module needs no JAX, so
that a reader of workdirs can use it.
"""

import dataclasses
import math
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

Value = bool | int | float | str | None
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Field:
    """A config field. One whose default is None also takes None.

    Attributes:
      default: its value if the user sets none and nothing calls for another.
      meaning: the text that `--list_fields` shows.
      kind: the type of its values.
      least: the smallest valid number.
      below: the bound that numbers stay under.
      may_change: whether a resumed run may change it. Training either does not depend on such a
        field, or only through content that is compared by its fingerprint.
      traced: whether the compiled round takes the value as an argument, so that runs which differ
        only in it share their compilation. Zero stays a constant, as it turns work off.
      follows: the fields on which its value depends while it is unset.
      any_spelling: whether this field of text also takes a number or a list, and spells it out.
      choices: its valid values, unless they are the names of registered methods.
    """

    default: Value
    meaning: str
    kind: type
    least: float = 0
    below: float = math.inf
    may_change: bool = False
    traced: bool = False
    follows: tuple[str, ...] = ()
    any_spelling: bool = False
    choices: tuple[str, ...] = ()


def _field(default: T, meaning: str, **details: object) -> T:
    return dataclasses.field(default=default, metadata={"meaning": meaning, **details})


# fmt: off
@dataclasses.dataclass(frozen=True)
class Data:
    name: str = _field(
        "digits", "digits, a TFDS name, or the path of a table, an .npz, or a folder of IDX "
        "files, class folders, Parquet files or LEAF's files.", may_change=True)
    directory: str = _field("", "TFDS's data directory; by default its own.", may_change=True)
    train_split: str = _field("", "The TFDS split to train on; by default train.", may_change=True)
    test_split: str = _field("", "The TFDS split to test on; by default test.", may_change=True)
    target: str = _field(
        "", "The column to predict, of a table or of Parquet files with images; for next_token, "
        "the one with the text.", may_change=True)
    client_feature: str = _field(
        "", "The TFDS feature, or the comma-separated columns of a table or of Parquet files, "
        "that name the client; for IDX files, writer.", may_change=True)
    drop: str = _field("", "A table's comma-separated columns to leave out.")
    keep: str = _field(
        "", "A table's comma-separated columns to use although they look like ids.")
    group: str = _field(
        "", "The column whose rows stay on one side of every split, such as a patient's id.")
    sequence_length: int = _field(80, "The tokens in a row of text.", least=2, below=2**16 + 1)
    resize: int = _field(
        0, "The side that images are resized to; 0 leaves them as they are.", below=2_049)
    channel_axis: int | None = _field(
        None, "The arrays' channel axis; by default judged from the shape.", least=-4, below=4,
        may_change=True)
    scaling: str = _field(
        "symmetric", "How inputs are scaled. Unset, it is standard for tables, signals and "
        "volumes, and that of any pretrained weights.",
        follows=("data.name", "model.pretrained", "initial_variables"),
        choices=("symmetric", "unit", "standard", "none", "pretrained"))
    crop_padding: int = _field(
        0, "Augment with random crops, after padding each image with this many reflected pixels; "
        "at most 1,000.", below=1_001)
    flip: bool = _field(False, "Augment with random left-right flips.")
    validation_fraction: float = _field(
        0.0, "The share of the training split that is held out to choose settings on.", below=1)


@dataclasses.dataclass(frozen=True)
class Task:
    kind: str = _field(
        "classification", "What the model predicts, and how that is scored. Unset, it follows the "
        "targets.", follows=("data.name", "data.target"))


@dataclasses.dataclass(frozen=True)
class Partition:
    kind: str = _field(
        "classes", "How the examples are divided among the clients. Unset, it is file if "
        "partition.file is set, natural if the data names clients, and iid if the task has no "
        "classes.", follows=("data.name", "data.client_feature", "partition.file"),
        choices=("iid", "classes", "shards", "dirichlet", "quantity", "natural", "file"))
    file: str = _field(
        "", "A JSON object from each client's name to its indices into the training data, such as "
        "a run's split.json.", may_change=True)
    num_clients: int = _field(
        10, "The number of clients. The partition natural takes it from the data instead.", least=1)
    classes_per_client: int = _field(
        2, "The shards that a client gets under the partitions classes and shards.", least=1)
    examples_per_class: int = _field(0, "The examples in a shard; 0 uses all the data.")
    alpha: float = _field(
        0.5, "The concentration of the partitions dirichlet and quantity. Smaller is more skewed.")
    min_examples: int = _field(0, "The fewest examples that a client may have.")
    feature_shift: str = _field(
        "none", "What differs in how each client sees its images.",
        choices=("none", "brightness", "contrast", "noise"))
    shift_strength: float = _field(0.5, "The largest feature shift that a client can draw.")
    unseen: str = _field(
        "", "The clients that never train, and on which the model is scored as new ones: a share "
        "such as 0.2, or comma-separated ids as the data spells them.", any_spelling=True)
    centralized: bool = _field(
        False, "Join all the clients' examples, and train on them without a server: the ceiling "
        "of a comparison.")
    local: bool = _field(
        False, "Let every client train alone, for as many steps, and send nothing: the floor of a "
        "comparison.")


@dataclasses.dataclass(frozen=True)
class Model:
    name: str = _field(
        "small_cnn", "A built-in model, or your own as package.module:name or file.py:name. "
        "Unset, it is mlp for a table, cnn1d for signals, cnn3d for volumes and transformer for "
        "text.", follows=("data.name",))
    norm: str = _field(
        "batch", "The normalization. Unset, it is the model's usual one: layer for vit and "
        "transformer.", follows=("model.name",))
    replace_norms: bool = _field(
        False, "Whether every norm layer of your own model becomes model.norm.")
    norm_overrides: str = _field(
        "", "Other norms by place, as comma-separated WHERE:NORM, such as dense:layer. WHERE is "
        "conv or dense for the norms after such layers, or a pattern of paths. A later entry wins.")
    keep_statistics: bool = _field(
        False, "Whether a swapped batch norm's running statistics stay, as a fixed standardization "
        "before the new norm. Unset, it is true for trained weights.",
        follows=("model.pretrained", "initial_variables"))
    pretrained: str = _field(
        "", "timm's weights for resnet18, resnet34, resnet50 or vit: a Hugging Face name, a folder "
        "or a .safetensors file.", may_change=True)
    trainable: str = _field(
        "", "The parameters that train, comma-separated: norms, head, or patterns of paths such "
        "as conv8_*. By default all.")
    private: str = _field(
        "", "Likewise, the layers that each client keeps to itself, besides what the statistics "
        "policy has it keep.")
    norm_momentum: float | None = _field(
        None, "The share of the running statistics that a step keeps; by default 0.9, or that of "
        "the layer that is swapped.", below=1)
    norm_epsilon: float | None = _field(
        None, "Added to the variance; by default 1e-5, or that of the layer that is swapped.")
    num_groups: int | None = _field(
        None, "Group norm's groups; by default the model's own.", least=1)


@dataclasses.dataclass(frozen=True)
class Client:
    epochs: int = _field(
        1, "The passes over its examples that a client makes in a round; at most 10,000.", least=1,
        below=10_001)
    batch_size: int = _field(16, "The examples in a local step; 0 for all of the client's.")
    last_batch: str = _field(
        "even", "How a client's examples are cut into batches: even, in sizes that differ by one "
        "at most, or short, in full batches and the remainder.",
        choices=("even", "short"))
    max_steps: int = _field(0, "The most local steps in a round; 0 for no limit.", below=2**31)
    failure_rate: float = _field(0.0, "The chance that a sampled client sends nothing.", below=1)
    optimizer: str = _field(
        "sgd", "The clients' optimizer. It starts afresh every round.",
        choices=("sgd", "adam", "adamw"))
    learning_rate: float = _field(
        0.05, "The clients' learning rate. Unset, it is 0.001 for adam and adamw.", traced=True,
        follows=("client.optimizer",))
    momentum: float = _field(0.0, "The momentum of the clients' SGD.", below=1, traced=True)
    weight_decay: float = _field(
        0.0, "Each parameter times this is added to its gradient, or under adamw to its step.",
        traced=True)
    decay_norms: bool = _field(
        True, "Whether weight decay also shrinks the norms' parameters and the biases.")
    clip_norm: float = _field(
        0.0, "The largest norm of a local gradient; 0 for no clipping.", traced=True)
    schedule: str = _field(
        "constant", "How the learning rate falls over the rounds.",
        choices=("constant", "step", "exponential", "cosine"))
    decay_rounds: int = _field(
        0, "The rounds in which step and exponential fall by decay_rate, and cosine falls to "
        "zero; 0 for the rounds of the first launch, or under step a third of them.",
        follows=("client.schedule",))
    decay_rate: float = _field(0.5, "The factor by which the schedules step and exponential fall.")
    correction: str = _field("none", "What is added to each local gradient.")


@dataclasses.dataclass(frozen=True)
class Server:
    clients_per_round: int = _field(0, "The cohort's size; 0 for all clients.")
    aggregator: str = _field("mean", "How the server combines the clients' uploads.")
    optimizer: str = _field(
        "sgd", "The optimizer that steps along the aggregated update. sgd at a learning rate of "
        "1.0 is FedAvg.",
        choices=("sgd", "momentum", "adam", "yogi", "adagrad"))
    learning_rate: float = _field(
        1.0, "The learning rate of the server optimizer. Unset, it is 0.01 for the adaptive ones.",
        traced=True, follows=("server.optimizer",))
    momentum: float = _field(
        0.9, "The first-moment decay of momentum, adam and yogi.", below=1, traced=True)
    beta2: float = _field(0.99, "The second-moment decay of adam and yogi.", below=1, traced=True)
    epsilon: float = _field(
        0.001, "Added to the denominator of adam, yogi and adagrad.", traced=True)
    average_decay: float = _field(
        0.0, "Also evaluate a moving average of the global model, of which each round keeps this "
        "share, such as 0.9; 0 for none.", below=1, traced=True)


@dataclasses.dataclass(frozen=True)
class Statistics:
    policy: str = _field("average", "How batch norm's statistics are handled.")


@dataclasses.dataclass(frozen=True)
class Compression:
    kind: str = _field("none", "What a client does to its upload before sending it.")


@dataclasses.dataclass(frozen=True)
class Privacy:
    clip_norm: float = _field(
        0.0, "The largest norm of a client's update, under user-level differential privacy; 0 for "
        "no privacy.", traced=True)
    noise_multiplier: float = _field(
        0.0, "The noise's deviation over the clip norm. Give this or privacy.epsilon.", traced=True)
    epsilon: float | None = _field(
        None, "What the first launch's rounds may spend, from which the noise follows.",
        traced=True)
    delta: float = _field(
        1e-05, "The delta of (epsilon, delta)-privacy. Unset, it is at most 0.01 over the number "
        "of clients.", below=1, follows=("partition.num_clients",))
    statistics_clip_norm: float = _field(
        1.0, "The largest norm of a client's change to all of batch norm's statistics, in units "
        "of each channel's deviation and variance.", traced=True)
    statistics_share: float = _field(
        0.1, "The share of each round's privacy budget that batch norm's statistics get.", below=1,
        traced=True)
    public_data: str = _field(
        "", "A file of public examples, to which a private run fits its columns, scaling and "
        "vocabulary.", may_change=True)


@dataclasses.dataclass(frozen=True)
class Attack:
    kind: str = _field("none", "What the faulty clients do.")
    fraction: float = _field(0.1, "The share of all clients that are faulty.")
    target: str = _field(
        "both", "Which part of their upload they forge.",
        choices=("weights", "statistics", "both"))


@dataclasses.dataclass(frozen=True)
class Evaluation:
    batch_size: int = _field(
        128, "The examples in a test batch. It changes a score only where a norm uses the test "
        "batch's statistics.", least=1)
    clients: int = _field(
        100, "The most clients that are scored on their own test data during training; a fixed "
        "sample if there are more. At the end all are scored, unless this is 0.", may_change=True)
    examples_per_client: int = _field(
        100, "The test examples drawn for each such client; at most 100,000.", least=1,
        below=100_001)
    tuning_steps: int = _field(
        10, "The local steps that an unseen client takes before its tuned scores; 0 for none.",
        below=100_001)
    headline: str = _field(
        "", "The metric that tuning chooses by and the report ranks by, such as auroc. Unset, it "
        "is the task's first; if a class is rare, auroc for two classes and macro_f1 for more.",
        follows=("task.kind",))
    positive_class: str = _field(
        "", "Of two classes, the one that auprc is about. Unset, it is the second, unless the "
        "first is rare.", follows=("task.kind",))


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    every: int = _field(
        20, "Rounds between the periodic diagnostics, which the first and last round also take; 0 "
        "for never.", may_change=True)
    probe_size: int = _field(
        128, "The examples in the batch that clients are compared on.", least=1)


@dataclasses.dataclass(frozen=True)
class Compute:
    dtype: str = _field(
        "float32", "The type that layers compute in. Weights and statistics stay float32.",
        choices=("float32", "bfloat16"))
    precision: str = _field(
        "default", "The precision of the model's float32 products on an accelerator. default is "
        "TF32 on a recent GPU and bfloat16 on a TPU; highest is full float32, as on a "
        "CPU.",
        choices=("default", "high", "highest"))
    stream: bool | None = _field(
        None, "Whether the data stays on the host, from where each round takes its cohort's "
        "examples; by default if it is large.", may_change=True)
    clients_in_flight: int = _field(
        0, "The clients that a device trains at once; 0 for one on CPU and as many as fit on an "
        "accelerator.", may_change=True)


@dataclasses.dataclass(frozen=True)
class Run:
    """The fields outside the sections."""

    seed: int = _field(
        0, "Decides the partition, initial weights, cohorts and batches.", below=2**31)
    rounds: int = _field(
        40, "Rounds to train; 0 saves the initial model. Raise it to extend a run.", below=2**31,
        may_change=True)
    eval_every: int = _field(
        2, "Rounds between evaluations; 0 for only the rounds that make the score, which are "
        "always evaluated.", may_change=True)
    checkpoint_every: int = _field(
        100, "Rounds between checkpoints; 0 for only the last round.", may_change=True)
    initial_variables: str = _field(
        "", "A model.msgpack to start from. If it is in a workdir, it brings that run's model, "
        "norm and scaling.", may_change=True)
# fmt: on


SECTIONS = {
    section.__name__.lower(): section
    for section in (
        *(Data, Task, Partition, Model, Client, Server, Statistics),
        *(Compression, Privacy, Attack, Evaluation, Diagnostics, Compute),
    )
}


def _declared(section: type, prefix: str) -> Iterator[tuple[str, Field]]:
    for each in dataclasses.fields(section):
        kind = typing.cast(type, next(iter(typing.get_args(each.type)), each.type))
        default = typing.cast(Value, each.default)
        yield prefix + each.name, Field(default, kind=kind, **each.metadata)


FIELDS = dict(_declared(Run, "")) | {
    name: field
    for key, section in SECTIONS.items()
    for name, field in _declared(section, f"{key}.")
}


def by_dotted_name(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns `{"model": {"norm": "batch"}}` into `{"model.norm": "batch"}`."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        if hasattr(value, "items"):  # A ConfigDict is no Mapping.
            values |= by_dotted_name(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = value
    return values


def nested(values: Mapping[str, object]) -> dict[str, Any]:
    """The inverse of `by_dotted_name`."""
    config: dict[str, Any] = {}
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        (config.setdefault(section, {}) if section else config)[field] = value
    return config
