"""Finds the examples that must stay on one side of a split, and holds them out together.

A grouping is a whole number for each example, or None if every example stands alone.

So that no score comes from remembering an example, these stay together:

- the exact copies of an image, a row or a series;
- the rows of a table that share a value of `data.group` or an id. Where two ids cross, as users and
  items do, a person's counts.

Examples that agree by nature are no copies: the rows of a coarse table, and an example that makes
up more than a tenth of the data, such as a blank image. A test split that comes with the data is
used as it is.
"""

import numpy as np

from normfed.errors import InputError

# Rows are told apart with room to spare if this share of them differs in two thirds of the columns.
_STILL_DISTINCT = 0.85
# What makes up more than this share of the data, such as a blank image, recurs by nature.
_COMMON = 0.1


def copies(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Groups the examples that are copies of each other. It reads the numbers `x` a few times.

    The rows of a coarse table, such as one of a few answers of yes or no, agree by nature and are
    no copies. It shows in rows that nearly agree, or that agree and have different targets `y`.
    """
    codes, first = _number(hashes(x))
    sizes = np.bincount(codes)
    copied = (sizes > 1) & (sizes <= max(_COMMON * len(x), 4))
    if not copied.any():
        return None
    if x.ndim <= 2:
        differs = (y != y[first[codes]]).reshape(len(y), -1).any(axis=1)
        disputed = np.bincount(codes, differs) > 0
        if disputed[copied].mean() > 0.5 or _is_coarse(x[first].reshape(len(first), -1)):
            return None
    return _number(np.where(copied[codes], first[codes], np.arange(len(x))))[0]


def join(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    """Returns the finest grouping that keeps together whatever either of the two does."""
    if one is None or other is None:
        return other if one is None else one
    from scipy import sparse  # It is slow to import.

    one, other = _number(one)[0], _number(other)[0] + len(one)
    links = sparse.coo_array((np.ones(len(one)), (one, other)), shape=(2 * len(one),) * 2)
    return _number(sparse.csgraph.connected_components(links, directed=False)[1][one])[0]


def held_out(
    strata: np.ndarray, groups: np.ndarray | None, fraction: float, seed: int, kind: str = "class"
) -> np.ndarray:
    """Marks about `fraction` of the examples of each stratum, in whole groups.

    Every stratum keeps at least one example. `kind` says what the strata are, for a refusal.
    """
    rng = np.random.default_rng([seed, *b"hold_out"])
    codes, first = _number(np.arange(len(strata)) if groups is None else groups)
    # A group counts towards the stratum of its first example.
    stratum = np.unique(strata[first], return_inverse=True)[1]
    order = np.lexsort((rng.random(len(first)), stratum))
    stratum, size = stratum[order], np.bincount(codes)[order]
    totals = np.bincount(stratum, size)
    before = np.cumsum(size) - size - (np.cumsum(totals) - totals)[stratum]
    # Each stratum's groups get evenly spaced positions in [0, 1), so that holding out the lowest
    # positions takes the same share of every stratum. Its last group is never held out.
    position = (before + size * rng.random(len(totals))[stratum]) / totals[stratum]
    position[before + size == totals[stratum]] = np.inf
    values, examples = np.unique(strata, return_index=True)
    position[np.isin(order, codes[examples[~np.isin(values, strata[first])]])] = np.inf

    spare = np.argsort(position, kind="stable")[: np.isfinite(position).sum()]
    if not fraction:
        return np.zeros(len(strata), bool)
    if not len(spare):
        unit = "" if groups is None else " group (data.group, an id, or an example and its copies)"
        raise InputError(f"No example can be held out, because each {kind} has only one{unit}.")
    count = np.abs(np.cumsum(size[spare]) - round(fraction * len(strata))).argmin() + 1
    return np.isin(codes, order[spare[:count]])


def hashes(x: np.ndarray) -> np.ndarray:
    """Returns a number for each example, which within one process only its copies share."""
    # Adding zero turns -0.0 into 0.0.
    rows = (row + 0 for row in x) if x.dtype.kind == "f" else x
    return np.fromiter((hash(row.tobytes()) for row in rows), np.int64, len(x))


def _number(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the values in the order in which they first occur, and says where that is."""
    _, first, codes = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first)).astype(np.int32)[codes], np.sort(first)


def _is_coarse(distinct: np.ndarray) -> bool:
    """Whether many of these different rows agree, whichever third of the columns is ignored."""
    varying = np.flatnonzero((distinct != distinct[0]).any(axis=0))
    return len(varying) < 2 or all(
        len(np.unique(hashes(np.delete(distinct, third, axis=1)))) < _STILL_DISTINCT * len(distinct)
        for third in np.array_split(varying, min(3, len(varying)))
    )
