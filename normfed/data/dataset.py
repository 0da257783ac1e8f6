"""The form that every data set takes once it is loaded."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int, Integer, Real, Shaped

from normfed.config.rules import CURRENT, Rules
from normfed.data import groups
from normfed.data.limits import check_size
from normfed.errors import InputError

INPUTS = ("pixels", "table", "tokens")
LABELS = ("classes", "flags", "numbers", "tokens", "arrays")

Encoding = dict[str, Any]  # JSON, whose keys depend on the kind of data.
# New examples as a user has them: a table's path, its rows or columns, text, or an array.
Raw = str | os.PathLike | Iterable


class Split(NamedTuple):
    """Labelled examples.

    Attributes:
      x: (examples, features), or signals, images or volumes as (examples, *positions, channels), as
        uint8 or float32; or (examples, length) int32 token ids, of which 0 is padding.
      y: int32 labels from 0 to classes - 1, or the other targets that `from_arrays` describes.
      client: the int32 id of each example's owner, numbered alike in all splits, or None.
      group: a whole number that examples share if they must stay on one side of every split, such
        as a patient's visits; or None.
      row: each example's place from 0 in the training data as its source has it, before any was
        held out or left out. `partition.file` counts by it. It is None in a test split that came
        with the data, and where it would only count the examples.
    """

    x: Real[np.ndarray, "examples *features"]
    y: Shaped[np.ndarray, "examples *labels"]
    client: Int[np.ndarray, " examples"] | None = None
    group: Integer[np.ndarray, " examples"] | None = None
    row: Integer[np.ndarray, " examples"] | None = None


class Unseen(NamedTuple):
    """The clients that never train, as `partition.unseen` names them.

    Attributes:
      examples: all of theirs.
      own: for each client, the indices of the examples that a model may adapt to.
      tested: for each client, those of the other examples, on which a model is scored.
      names: the id of each client.
    """

    examples: Split
    own: list[Int[np.ndarray, " _own"]]
    tested: list[Int[np.ndarray, " _tested"]]
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A training and a test split.

    Attributes:
      train: the examples that are divided among the clients.
      test: the examples that models are evaluated on.
      class_names: label `i` in `Split.y` stands for `class_names[i]`. For other targets, they name
        the flags, the numbers or the tokens, so that a model always has `num_classes` outputs.
      client_names: the ids that the data's author gave to the clients. Code `i` in `Split.client`
        stands for `client_names[i]`. It is empty if the data has no client ids.
      inputs: what `Split.x` holds, which decides how it is scaled: `pixels`, `table` or `tokens`.
        Signals and volumes count as `pixels`.
      encoding: how `encode` turns raw rows or text into `Split.x`, as data that JSON can hold. It
        is None for arrays, unless they lay so far from zero that an `offset` was taken off.
      labels: what `Split.y` holds: `classes`, `flags`, `numbers`, `tokens` or `arrays`.
      public: examples of no client, in the same form, to which a private run fits its scaling.
        `load` lets them alone decide `class_names` and `encoding`.
      classes_listed: whether `class_names` is a list that stands apart from the examples, and was
        not gathered from their labels.
      source_rows: the number of places that `Split.row` counts, if there is one.
      unseen: the clients that were set apart, and have no part in anything else here.
      remake: the call of `load` or `from_arrays` that gave it, which a run repeats if it needs
        other `labels`, `rules` or `encoding`. A changed copy has none.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    client_names: tuple[str, ...] = ()
    inputs: str = "pixels"
    encoding: Encoding | None = None
    labels: str = "classes"
    public: Split | None = None
    classes_listed: bool = True
    source_rows: int = 0
    unseen: Unseen | None = None
    remake: "functools.partial[Dataset] | None" = dataclasses.field(
        default=None, init=False, repr=False
    )

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def made_by(self, call: "functools.partial[Dataset]") -> Self:
        """Returns a copy whose `remake` is this call."""
        copy = dataclasses.replace(self)
        object.__setattr__(copy, "remake", call)
        return copy

    def __iter__(self) -> Iterator[Any]:
        """Allows `train, test, class_names = dataset`."""
        return iter((self.train, self.test, self.class_names))


def fingerprint(dataset: Dataset) -> str:
    """Returns a hash of every example, label and client id, in order, the public ones too."""
    digest = hashlib.sha256(str(dataset.num_classes).encode())
    if dataset.inputs != "pixels":
        digest.update(dataset.inputs.encode())
    public = dataset.public[:2] if dataset.public else ()
    unseen = (*dataset.unseen.examples[:2], *dataset.unseen.tested) if dataset.unseen else ()
    for array in (*dataset.train[:3], *dataset.test[:3], *public, *unseen):
        if array is None:
            digest.update(b"none")
        else:
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def with_rows(dataset: Dataset) -> Dataset:
    """Numbers the training examples as they stand, unless their reader has numbered them."""
    train, count = dataset.train, len(dataset.train.y)
    if train.row is not None and len(train.row) == count and dataset.source_rows:
        return dataset
    train, test = train._replace(row=np.arange(count)), dataset.test._replace(row=None)
    return dataclasses.replace(dataset, train=train, test=test, source_rows=count)


def renumbered(dataset: Dataset, rows: np.ndarray, count: int) -> Dataset:
    """For a reader whose training arrays were these `rows` of the `count` in its files."""
    train, test = (
        split if split.row is None else split._replace(row=rows[split.row])
        for split in (dataset.train, dataset.test)
    )
    return dataclasses.replace(dataset, train=train, test=test, source_rows=count)


def hold_out(
    split: Split, fraction: float, seed: int, rules: Rules = CURRENT
) -> tuple[Split, Split]:
    """Returns `(rest, held)`, where `held` is a random `fraction` of the examples.

    Every class gives that fraction, to within rounding, and keeps at least one example. If the
    split has client ids, the same holds for every client instead. Targets other than classes
    play no part. The examples of one `group` stay together, and so do the copies of an example.
    Both parts keep their order.
    """
    held = held_rows(split, fraction, seed, rules)
    return select(split, ~held), select(split, held)


def held_rows(split: Split, fraction: float, seed: int, rules: Rules = CURRENT) -> np.ndarray:
    """Marks the examples that `hold_out` holds out."""
    if not 0 <= fraction < 1:
        raise InputError(f"The fraction to hold out must be from 0 to below 1, not {fraction}.")
    check_size(split.x.nbytes, "Holding out examples copies the data, which")
    copies = groups.copies(split.x, split.y) if rules.keep_copies_together else None
    strata, kind = (
        (_classes(split.y), "class") if split.client is None else (split.client, "client")
    )
    return groups.held_out(strata, groups.join(split.group, copies), fraction, seed, kind)


def ranks(codes: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's place in its group when they are taken in `order`, and its size."""
    sizes = np.bincount(codes)
    order = order[np.argsort(codes[order], kind="stable")]
    rank = np.empty(len(codes), int)
    rank[order] = np.arange(len(codes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return rank, sizes[codes]


def fifth(size: np.ndarray) -> np.ndarray:
    """How many of a client's `size` examples are for testing: at least one, but never all."""
    return np.minimum(np.maximum((size + 2) // 5, 1), size - 1)


def _classes(y: np.ndarray) -> np.ndarray:
    return y if y.ndim == 1 and y.dtype.kind != "f" else np.zeros(len(y), int)


def select(split: Split, mask: np.ndarray) -> Split:
    if split.row is not None and len(split.row) != len(split.y):
        split = split._replace(row=None)  # The user has put other examples in their place.
    return Split(split.x[mask], split.y[mask], *(a if a is None else a[mask] for a in split[2:]))
