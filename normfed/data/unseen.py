"""Sets whole clients apart for `partition.unseen`, before anything is fitted to the data.

The others then give the data set that they would give alone: its splits, classes, columns and
vocabulary. The unseen clients' examples are read as new ones are after training, and those of a
class that no other client has are left out with a warning.

Each unseen client's examples are in two parts: those that a model may adapt to, and those that it
is scored on. These are its training and its test examples if the data has both. Otherwise they are
two halves, the same in every run, between which no group or copy is divided.

- The test split loses their examples too. One that names no clients stays whole.
- A whole number is an id, and so is a fraction that a client is called by. Put an id with a comma
  in double quotes. A share takes at least one client.
- Where a partition such as `dirichlet` makes the clients, a share takes the last of them. Their
  labels have a part in that partition and in the list of classes, but nothing is fitted to their
  examples. They are scored on test examples in their own class proportions.
"""

import contextlib
import csv
import dataclasses
import hashlib
import math
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
from absl import logging

from normfed.data import groups, labels, tokens
from normfed.data.dataset import Dataset, Split, Unseen, select, with_rows
from normfed.errors import InputError

FIELD = "partition.unseen"


def share_of(value: str) -> float | None:
    """The share that the field's value may stand for. A whole number other than 0 is an id."""
    with contextlib.suppress(ValueError):
        if 0 <= float(value or 0) < 1:
            return float(value or 0)
    return None


def choose(value: str, names: Sequence[str], order: Sequence[str] | None = None) -> list[str]:
    """Those of the clients' `names` that the field's value means.

    Args:
      value: ids or a share. A client that is called `0` or `0.5` goes before the share.
      names: of all clients. Numbered clients, which no id can mean, have none.
      order: the clients that could train, of which a share takes the first. By default it is
        `names`, in an order that depends on nothing else.
    """
    order = shuffled(names) if order is None else order
    value = _spelled(value)
    if value in names:
        chosen = [value]
    elif (share := share_of(value)) is not None:
        chosen = list(order[: max(math.floor(share * len(order) + 0.5), share > 0)])
    elif not names:
        raise InputError(
            f"{FIELD}={value!r} is no share below 1, such as 0.2, and the clients have no ids to "
            "name them by. Give a share, or data that names its clients."
        )
    else:
        listed = next(csv.reader([" ".join(value.splitlines())], skipinitialspace=True))
        chosen = list(dict.fromkeys(map(_spelled, listed)))
        if unknown := [name for name in chosen if name not in names]:
            raise InputError(
                f"{FIELD} names {unknown[0]!r}, which is no client. Give a share below 1, such as "
                f"0.2, or some of these ids: {labels.abridge(map(repr, names))}."
            )
    if chosen and not set(order) - set(chosen):
        raise InputError(f"{FIELD}={value!r} leaves no client to train. Hold out fewer.")
    return chosen


def shuffled(names: Sequence[str]) -> list[str]:
    """The names in an order that is the same for every seed, as the test split is."""
    return sorted(names, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())


def gather(examples: Split, is_test: np.ndarray, names: Sequence[str]) -> Unseen:
    """The clients that own these examples. `names` has the id of each code in `examples.client`."""
    assert examples.client is not None
    if not len(is_test):
        raise InputError(f"The clients of {FIELD} have no example to score. Hold out others.")
    codes, owners = np.unique(examples.client, return_inverse=True)
    own, tested = [], []
    for indices in np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1]):
        held = is_test[indices]
        if held.all() or not held.any():
            held = _half(select(examples, indices))
        own.append(indices[~held])
        tested.append(indices[held])
    return Unseen(Split(examples.x, examples.y), own, tested, tuple(names[i] for i in codes))


def of_partition(dataset: Dataset, clients: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Unseen:
    """By their ids, the clients with these indices into the training and the test split."""
    parts = [
        select(split, indices)._replace(client=np.full(len(indices), code))
        for code, both in enumerate(clients.values())
        for split, indices in zip((dataset.train, dataset.test), both, strict=True)
    ]
    is_test = np.repeat(np.arange(len(parts)) % 2 == 1, [len(part.y) for part in parts])
    return gather(joined(parts), is_test, list(clients))


def of_classes(unseen: Unseen, names: Sequence[str], known: Sequence[str]) -> Unseen:
    """Numbers as `known` does the classes that are numbered as in `names`."""
    place = {name: i for i, name in enumerate(known)}
    y = np.array([place.get(name, -1) for name in names], np.int32)[unseen.examples.y]
    unknown = [names[i] for i in np.unique(unseen.examples.y[y < 0])]
    return only(unseen._replace(examples=unseen.examples._replace(y=y)), y >= 0, unknown)


def only(unseen: Unseen, is_known: np.ndarray, unknown: Sequence[object]) -> Unseen:
    """Leaves out the examples that have one of the `unknown` labels, for which no output is."""
    if is_known.all():
        return unseen
    warn_of_labels(int((~is_known).sum()), unknown)
    owners, is_test = np.zeros(len(is_known), np.int32), np.zeros(len(is_known), bool)
    for code, (own, tested) in enumerate(zip(unseen.own, unseen.tested, strict=True)):
        owners[own], owners[tested], is_test[tested] = code, code, True
    examples = select(unseen.examples._replace(client=owners), is_known)
    return gather(examples, is_test[is_known], unseen.names)


def warn_of_labels(count: int, unknown: Sequence[object]) -> None:
    logging.warning(
        "Leaving out %d examples of the unseen clients, as no other client has their labels: %s.",
        *(count, labels.abridge(unknown)),
    )


def set_apart(dataset: Dataset, value: str) -> Dataset:
    """Takes the clients out of a data set that is split already: a text, or one built by hand."""
    train, test, _ = numbered = with_rows(dataset)
    if train.client is None:
        return dataset
    owned = [split for split in (train, test) if split.client is not None]
    everyone = np.concatenate([split.client for split in owned if split.client is not None])
    names = dataset.client_names or tuple(map(str, range(everyone.max() + 1)))
    present, training = ([names[i] for i in np.unique(codes)] for codes in (everyone, train.client))
    if not (chosen := set(choose(value, present, shuffled(training)))):
        return dataset
    if "columns" in (dataset.encoding or {}):
        raise _cannot_fit_again()
    is_unseen = np.array([name in chosen for name in names])
    parts = [select(split, is_unseen[split.client]) for split in owned]
    is_test = np.arange(sum(len(part.y) for part in parts)) >= len(parts[0].y)
    train, test = (
        s if s.client is None else select(s, ~is_unseen[s.client]) for s in (train, test)
    )
    if not len(test.y):
        raise InputError(f"{FIELD}={value!r} leaves no test example. Hold out other clients.")
    unseen = gather(joined(parts), is_test, names)
    return with_vocabulary_of(dataclasses.replace(numbered, train=train, test=test, unseen=unseen))


def with_vocabulary_of(dataset: Dataset, rows: np.ndarray | slice = slice(None)) -> Dataset:
    """Leaves to a text's vocabulary only the characters in these training rows."""
    encoding = dataset.encoding or {}
    if "vocabulary" not in encoding or encoding.get("public"):
        return dataset
    kept = np.union1d(dataset.train.x[rows], dataset.train.y[rows])
    kept = kept[(kept > 0) & (kept <= len(encoding["vocabulary"]))]
    new_ids = np.full(dataset.num_classes, len(kept) + 1, np.int32)
    new_ids[np.r_[0, kept]] = np.arange(len(kept) + 1)
    vocabulary = [encoding["vocabulary"][i - 1] for i in kept]

    def renumbered(split: Split) -> Split:
        return split._replace(x=new_ids[split.x], y=new_ids[split.y])

    unseen = dataset.unseen
    return dataclasses.replace(
        dataset,
        train=renumbered(dataset.train),
        test=renumbered(dataset.test),
        unseen=unseen and unseen._replace(examples=renumbered(unseen.examples)),
        class_names=(tokens.PADDING_NAME, *vocabulary, tokens.UNKNOWN_NAME),
        encoding=encoding | {"vocabulary": vocabulary, "unknown": True},
    )


def fitted_to(dataset: Dataset, rows: np.ndarray) -> Dataset:
    """The data set with the columns or the vocabulary that these training rows alone decide."""
    encoding = dataset.encoding or {}
    if "columns" not in encoding or encoding.get("public"):
        return with_vocabulary_of(dataset, rows)
    if dataset.remake is None:
        raise _cannot_fit_again()
    return dataset.remake(deciding=rows)


def joined(splits: Sequence[Split]) -> Split:
    columns = zip(*splits, strict=True)
    x, y, *rest = (None if any(a is None for a in c) else np.concatenate(c) for c in columns)
    assert x is not None and y is not None
    return Split(x, y, *rest)


def _half(split: Split) -> np.ndarray:
    """Marks half of a client's examples, or all if they cannot be divided."""
    count = len(split.y)
    if split.x.dtype == np.int32:  # Rows of tokens continue each other, so the later half is taken.
        return np.arange(count) >= count // 2
    together = groups.join(split.group, groups.copies(split.x, split.y))
    by_class = [split.y] if split.y.ndim == 1 and split.y.dtype.kind != "f" else []
    for strata in *by_class, np.zeros(count, int):
        with contextlib.suppress(InputError):
            return groups.held_out(strata, together, 0.5, 0)
    return np.ones(count, bool)


def _cannot_fit_again() -> InputError:
    return InputError(
        f"{FIELD} fits a table's columns again, but this data set was changed after it was read. "
        "Pass it as data.load gave it."
    )


def _spelled(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())
