"""Reads the clients that a `partition.file` lists, and finds their examples in a data set.

An index counts from 0 through the training data as its source has it:

- arrays and IDX files: the first axis of `x_train`;
- a table or Parquet files: the rows below the header, file after file. A row without a target
  counts, and an empty row or a repeated header does not;
- class folders: the images by class and then by name, as torchvision's `ImageFolder` has them;
- LEAF's files: the examples in the order of `user_data`, file after file;
- TFDS: the records of the training split in the order of `as_data_source`, not of `as_dataset`;
- `digits`, text, and a `Dataset` that you built: the examples of `Dataset.train`.

`Split.row` has these numbers. Examples that no client lists are not trained on. One that is held
out for validation, or left out for want of a label, leaves its client. Where the source has no test
split, each client is scored on those of its examples that were held out as one.

Clients that are the data's own, by name and by examples, are treated as `natural` ones. If the file
only moves some examples between those, each keeps its test examples. The order
of the clients and of their indices plays no part.
"""

import hashlib
import json
import os
import unicodedata
from pathlib import Path

import chardet
import numpy as np

from normfed.data import labels, limits
from normfed.data.dataset import Dataset, Split
from normfed.errors import InputError

FIELD = "partition.file"
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_FORM = 'such as {"ann": [0, 2], "bo": [1, 3]}'

# By name, each client's places in the source, in ascending order.
Listing = dict[str, np.ndarray]


class _Pairs(tuple[tuple[str, object], ...]):
    """A JSON object with all its entries. A dict would hide a name that is given twice."""


def read(name: str) -> Listing:
    """Returns the file's clients, in the order that natural ones would have."""
    if not name:
        raise InputError(f"partition.kind=file needs {FIELD}, the path of a JSON object {_FORM}.")
    where, content = f"{FIELD}={name!r}", _parsed(name)
    if not isinstance(content, _Pairs) or not content:
        raise InputError(f"{where} must be an object from each client to its indices, {_FORM}.")
    listing: Listing = {}
    for spelled, indices in content:
        client = unicodedata.normalize("NFC", spelled.strip())
        if not client:
            raise InputError(f"{where} has a client without a name. Give it one.")
        if client in listing:
            raise InputError(f"{where} names the client {client!r} twice. Rename or join them.")
        listing[client] = _indices(indices, f"In {where}, the client {client!r}")
    _check_distinct(listing, where)
    return {client: listing[client] for client in labels.in_order(listing)}


def fingerprint(listing: Listing) -> str:
    content = json.dumps({client: rows.tolist() for client, rows in listing.items()})
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def check_fits(listing: Listing, dataset: Dataset, name: str) -> None:
    """Raises unless the indices count through this data set's source."""
    count, everything = dataset.source_rows, np.sort(np.concatenate(list(listing.values())))
    for client, rows in listing.items():
        if len(rows) and rows[-1] >= count:
            from_one = everything[0] > 0 and everything[-1] == count
            raise InputError(
                f"In {FIELD}={name!r}, the client {client!r} has the index "
                f"{rows[rows >= count][0]}, but the training data has the examples 0 to "
                f"{count - 1}. "
                + "Mend it, or name the data that the file is for."
                + " If the file counts from 1, subtract 1 from every index." * bool(from_one)
            )
    kept = _rows(dataset.train)
    if np.array_equal(everything, np.arange(len(kept))) and kept.max() >= len(kept):
        raise InputError(
            f"{FIELD}={name!r} seems to count the {len(kept)} examples that are left for training, "
            f"but an index counts all {count} of the source. Write dataset.train.row[index] for "
            "each, or give the data a test split of its own."
        )
    if not np.isin(everything, kept).any():
        raise InputError(f"{FIELD}={name!r} lists no training example. Give a client some.")


def find(listing: Listing, split: Split) -> list[np.ndarray]:
    """For each client, the indices into `split` of those of its examples that are in it."""
    rows = _rows(split)
    places = np.full(1 + max(own.max(initial=0) for own in (rows, *listing.values())), -1)
    places[rows] = np.arange(len(rows))
    return [np.sort(found[found >= 0]) for own in listing.values() for found in [places[own]]]


def own_codes(listing: Listing, dataset: Dataset) -> dict[str, int] | None:
    """If the listed clients are the data's own, the code of each that has training examples."""
    if (owners := dataset.train.client) is None:
        return None
    codes = {}
    for client, indices in zip(listing, find(listing, dataset.train), strict=True):
        for code in np.unique(owners[indices]).tolist():
            if client != (dataset.client_names[code] if dataset.client_names else str(code)):
                return None
            codes[client] = code
    return codes


def _rows(split: Split) -> np.ndarray:
    """A test split that came with the data has none of the source's training examples."""
    return np.zeros(0, int) if split.row is None else split.row


def _parsed(name: str) -> object:
    path = Path(os.path.expanduser(name))
    try:
        limits.check_text(path.stat().st_size, path)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {FIELD}={name!r}: {error.strerror}.") from error
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    try:
        return json.loads(content.decode(found["encoding"] or "utf-8"), object_pairs_hook=_Pairs)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{FIELD}={name!r} is not JSON ({error}). Save it with json.dump, as an object {_FORM}."
        ) from None


def _indices(values: object, who: str) -> np.ndarray:
    if not isinstance(values, list):
        raise InputError(f"{who} has no list of indices. Give it one, such as [0, 2].")
    for value in values:
        # Some programs write every number with a decimal point.
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        if not is_whole or not 0 <= value < 2**53:
            shown = "an object" if isinstance(value, _Pairs) else json.dumps(value)[:40]
            raise InputError(f"{who} has {shown} as an index. Give whole numbers from 0.")
    return np.sort(np.array(values, np.int64))


def _check_distinct(listing: Listing, where: str) -> None:
    rows, counts = np.unique(np.concatenate(list(listing.values())), return_counts=True)
    for row in rows[counts > 1][:1]:
        first, *others = (client for client, own in listing.items() if row in own)
        to = f"both {first!r} and {others[0]!r}" if others else f"the client {first!r} twice"
        raise InputError(f"{where} gives the index {row} to {to}. List each example once.")
