"""Uses a data set's record of how raw rows or text became its examples."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jaxtyping import Real

from normfed.data import tokens
from normfed.data.dataset import Dataset, Encoding, Raw, Split
from normfed.errors import InputError


def refill_gaps(dataset: Dataset, validation: Split) -> tuple[Dataset, Split]:
    """Fills a table's gaps again, with the medians of the rows that are left in `dataset.train`.

    Call it once `validation` has been held out of the training split, so that those rows have no
    part in the features. Other data sets, and tables that public rows were fitted to, stay as
    they are.
    """
    encoding = dataset.encoding or {}
    if "columns" not in encoding or encoding.get("public"):
        return dataset, validation
    from normfed.data.tables import features

    unseen = dataset.unseen
    splits = dataset.train, dataset.test, validation, *([unseen.examples] if unseen else [])
    xs, columns = features.refill([split.x for split in splits], encoding["columns"])
    train, test, validation, *rest = (s._replace(x=x) for s, x in zip(splits, xs, strict=True))
    encoding, unseen = encoding | {"columns": columns}, unseen and unseen._replace(examples=rest[0])
    dataset = dataclasses.replace(dataset, train=train, test=test, encoding=encoding, unseen=unseen)
    return dataset, validation


def encode(raw: Raw, encoding: Encoding) -> Real[np.ndarray, "examples *features"]:
    """Returns unscaled examples like those in `Split.x`.

    Args:
      raw: for a table, a file's path or whatever `pandas.DataFrame` takes, such as a list of
        dicts; columns that were not features are ignored. For text, a string or several, each of
        which becomes one padded row. Otherwise an array.
      encoding: a data set's `encoding`.
    """
    if "columns" in encoding:
        from normfed.data.tables import new_rows  # pandas is slow to import.

        return new_rows.encode(raw, encoding)
    if "offset" in encoding:
        return (np.asarray(raw, np.float64) - encoding["offset"]).astype(np.float32)
    if not isinstance(raw, Iterable):
        raise InputError(f"x must be a text or several, not a {type(raw).__name__}.")
    texts = [tokens.clean(text) for text in ([raw] if isinstance(raw, str) else raw)]
    if not texts or not all(texts):
        raise InputError("x is empty, or one of its texts is. Give at least one character.")
    x = np.zeros((len(texts), encoding["sequence_length"]), np.int32)
    for row, ids in zip(x, tokens.text_ids(texts, encoding), strict=True):
        if len(ids) > len(row):
            raise InputError(
                f"A text has {len(ids)} characters, but data.sequence_length is {len(row)}. "
                "Pass its last characters, or cut it into rows."
            )
        row[: len(ids)] = ids
    return x
