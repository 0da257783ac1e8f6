"""Finds the client of each row, the rows that belong together, and the test rows."""

import collections
from collections.abc import Sequence

import numpy as np
import pandas as pd
from absl import logging

from normfed.data import groups, labels
from normfed.data.dataset import fifth, ranks
from normfed.data.tables import cells
from normfed.errors import InputError

# Ids that chain more than this share of the rows together leave no fair split.
_LARGEST_GROUP = 0.25


def clients(
    rows: pd.DataFrame, owners: Sequence[str], quietly: bool = False
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns the code of each row's client, and the clients' names. Without any, all are 0."""
    if not owners:
        return np.zeros(len(rows), np.int32), ()
    codes, names = np.zeros(len(rows), int), [""]
    for owner in owners:
        column = rows[owner]
        if (empty := column.isin(["", "?"]).to_numpy(bool)).any():
            cells.refuse(column, empty, "but every row needs a client. Fill it in, or delete it.")
        own_codes, own = cells.ids(column)
        if doubtful := [n for n in own if cells.is_gap(n) and not quietly]:
            logging.warning("In the column %r, %s names a client.", owner, " and ".join(doubtful))
        codes, pairs = pd.factorize(codes * len(own) + own_codes)
        # A slash inside a name is doubled, so that two clients never get the same name.
        own = [name.replace("/", "//") for name in own] if len(owners) > 1 else own
        names = [f"{names[pair // len(own)]}/{own[pair % len(own)]}" for pair in pairs]
    order, client_names = labels.encode({"client": np.array([name[1:] for name in names])})
    if quietly:
        return order["client"][codes], client_names
    spellings = collections.Counter(map(cells.name_key, client_names))
    if alike := [name for name in client_names if spellings[cells.name_key(name)] > 1]:
        logging.warning(
            "These clients differ only in letter case or spelling, and are kept apart: %s. Spell "
            "them alike to merge them.",
            labels.abridge(sorted(alike, key=cells.name_key)),
        )
    logging.info("Column %r: %d clients.", ",".join(owners), len(client_names))
    return order["client"][codes], client_names


def group_codes(column: pd.Series) -> np.ndarray | None:
    """Returns a code for each value, and another for each gap; or None if no value repeats."""
    codes = cells.ids(cells.narrow(column))[0]
    gaps = cells.gaps(column, among_numbers=True)
    codes = pd.factorize(np.where(gaps, -1 - np.arange(len(codes)), codes))[0].astype(np.int32)
    return codes if codes.max() + 1 < len(codes) else None


def by_ids(ids: pd.DataFrame, given: np.ndarray | None, owners: np.ndarray) -> np.ndarray | None:
    """Returns the `given` groups, joined with those of each column of ids whose values repeat."""
    for name, column in ids.items():
        if not column.duplicated().any() or (codes := group_codes(column)) is None:
            continue
        sizes = np.bincount(codes)
        if len(sizes) > 1 / _LARGEST_GROUP**2:  # Among many ids, so common a one stands for none.
            codes = group_codes(column.mask(sizes[codes] > _LARGEST_GROUP * len(codes), ""))
        # An id that only names the client again would leave the clients without test rows.
        if codes is None or np.median(pd.Series(codes).groupby(owners).nunique()) == 1:
            continue
        joined = groups.join(given, codes)
        assert joined is not None
        if given is None or _largest(joined) <= max(_largest(given), _LARGEST_GROUP * len(codes)):
            given = joined
        else:
            logging.warning(
                "The rows of one %r may be on both sides of a split, since another column's are "
                "kept together. To choose the column, set data.group.",
                name,
            )
    return given


def copies(features: pd.DataFrame, targets: pd.DataFrame) -> np.ndarray | None:
    """Returns the groups of rows that are copies of each other."""
    if not features.shape[1]:
        return None
    x, y = ([column.factorize()[0] for _, column in each.items()] for each in (features, targets))
    return groups.copies(np.stack(x, axis=1), np.stack(y, axis=1))


def test_rows(
    owners: np.ndarray, classes: np.ndarray, together: np.ndarray | None, seed: int = 0
) -> np.ndarray:
    """Marks a fixed fifth of each client's rows or groups, spread evenly over its classes."""
    if together is not None:
        _, first, codes = np.unique(together, return_index=True, return_inverse=True)
        return test_rows(owners[first], classes[first], None, seed)[codes]
    shuffled = np.random.default_rng([seed, *b"test_rows"]).permutation(len(owners))
    rank, size = ranks(owners, shuffled[np.argsort(classes[shuffled], kind="stable")])
    # A row is marked where the running count of test rows steps up. Each client's count starts at
    # a random point, so that small clients do not all give up the same class.
    start = np.random.default_rng([seed + 1, *b"test_rows"]).integers(2**31, size=owners.max() + 1)
    count = fifth(size)
    return (rank * count + start[owners]) % size < count


def check_test_rows(is_test: np.ndarray, has_groups: bool) -> None:
    if is_test.any():
        return
    if has_groups:
        raise InputError(
            "No row can be held out for testing, because each client has only one group of rows. "
            "Name a finer column in data.group, or a coarser one in data.client_feature."
        )
    raise InputError(
        "No row can be held out for testing, because each client has only one. Name a column in "
        "data.client_feature whose values repeat."
    )


def _largest(codes: np.ndarray) -> int:
    return int(np.bincount(codes).max())
