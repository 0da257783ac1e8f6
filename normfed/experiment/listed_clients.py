"""Makes the clients of a run from those that `partition.file` lists."""

import contextlib
from typing import NamedTuple

import numpy as np
from absl import logging

from normfed import data
from normfed.config.fields import Partition
from normfed.data import split_files, unseen
from normfed.data.partitions import large_enough
from normfed.errors import InputError


class Listed(NamedTuple):
    """A file's clients, checked against a data set.

    Attributes:
      listing: those that the data set has not set apart, in the order in which a run numbers them.
      are_natural: whether they are the data's own clients.
    """

    listing: split_files.Listing
    are_natural: bool


def read(part: Partition, dataset: data.Dataset) -> Listed:
    listing = split_files.read(part.file)
    split_files.check_fits(listing, dataset, part.file)
    codes = split_files.own_codes(listing, dataset)
    if codes is None:
        if dataset.unseen and unseen.share_of(part.unseen):
            raise InputError(
                f"A share in partition.unseen could mean the clients of {part.file} or the data's "
                "own, which are others. Name the ids to hold out."
            )
        return Listed(listing, are_natural=False)
    apart = dataset.unseen.names if dataset.unseen else ()
    order = sorted(listing, key=lambda name: codes.get(name, np.inf))
    return Listed({name: listing[name] for name in order if name not in apart}, are_natural=True)


def clients(listed: Listed, train: data.Split, min_examples: int) -> dict[str, np.ndarray]:
    """By name, each client's indices into what is left for training."""
    found = split_files.find(listed.listing, train)
    if not any(map(len, found)):
        raise InputError("All that partition.file lists is held out. Give the clients more.")
    if fewer := sum(map(len, listed.listing.values())) - sum(map(len, found)):
        logging.info(
            "Of partition.file's examples, %d do not train: they are held out for testing or "
            "validation, belong to an unseen client, or have no label.",
            fewer,
        )
    names = list(listed.listing)
    return {names[i]: found[i] for i in large_enough(found, min_examples)}


def test_sets(listed: Listed, names: list[str], test: data.Split) -> list[np.ndarray] | None:
    """Each client's own examples in a test split that was held out, if the file lists any."""
    found = split_files.find({name: listed.listing[name] for name in names}, test)
    return found if test.client is None and any(map(len, found)) else None


def namesakes_test_sets(
    listed: Listed, names: list[str], dataset: data.Dataset
) -> list[np.ndarray] | None:
    """The data's own test sets, if the file only moves some examples between the data's clients."""
    owners, tested = dataset.train.client, dataset.test.client
    if listed.are_natural or owners is None or tested is None:
        return None
    known = dataset.client_names or map(str, range(owners.max() + 1))
    codes = {name: code for code, name in enumerate(known)}
    found = split_files.find({name: listed.listing[name] for name in names}, dataset.train)
    for name, own in zip(names, found, strict=True):
        if name not in codes or 2 * np.sum(owners[own] == codes[name]) < len(own):
            return None
    sets = [np.flatnonzero(tested == codes[name]) for name in names]
    return sets if any(map(len, sets)) else None


def unseen_are_listed(part: Partition) -> bool:
    """Whether `partition.unseen` means clients of the file, and not those that the data names."""
    names = list(split_files.read(part.file))
    if unseen.share_of(part.unseen) and part.unseen not in names:
        return _are_numbered(names)
    with contextlib.suppress(InputError):
        return bool(unseen.choose(part.unseen, names))
    return False


def choose_unseen(value: str, names: list[str]) -> dict[int, str]:
    """By position, the unseen clients. Of numbered ones a share takes the last, as when made."""
    chosen = unseen.choose(value, names, names[::-1] if _are_numbered(names) else None)
    return {i: name for i, name in enumerate(names) if name in chosen}


def _are_numbered(names: list[str]) -> bool:
    return names == list(map(str, range(len(names))))
