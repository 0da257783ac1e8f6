"""Uses a data set's record of how raw rows or text became its examples."""

import dataclasses
from typing import Any

import numpy as np

from normfed.data import tokens
from normfed.data.dataset import Dataset, Encoding, Split
from normfed.errors import InputError


def refill_gaps(dataset: Dataset, validation: Split) -> tuple[Dataset, Split]:
    """Fills a table's gaps again, with the medians of the rows that are left in `dataset.train`.

    Call it once `validation` has been held out of the training split, so that those rows have no
    part in the features. Other data sets are returned as they are.
    """
    if not dataset.encoding or "columns" not in dataset.encoding:
        return dataset, validation
    from normfed.data.tables import features

    splits = dataset.train, dataset.test, validation
    xs, columns = features.refill([split.x for split in splits], dataset.encoding["columns"])
    train, test, validation = (split._replace(x=x) for split, x in zip(splits, xs, strict=True))
    return dataclasses.replace(
        dataset, train=train, test=test, encoding={"columns": columns}
    ), validation


def encode(raw: Any, encoding: Encoding) -> np.ndarray:
    """Returns unscaled examples like those in `Split.x`.

    Args:
      raw: for a table, a file's path or whatever `pandas.DataFrame` takes, such as a list of
        dicts; columns that were not features are ignored. For text, a string or several, each of
        which becomes one padded row.
      encoding: a data set's `encoding`.
    """
    if "columns" in encoding:
        from normfed.data.tables import examples  # pandas is slow to import.

        return examples.encode(raw, encoding["columns"])
    texts = [tokens.clean(text) for text in ([raw] if isinstance(raw, str) else raw)]
    x = np.zeros((len(texts), encoding["sequence_length"]), np.int32)
    for row, text in zip(x, texts, strict=True):
        if len(text) > len(row):
            raise InputError(
                f"A text has {len(text)} characters, but data.sequence_length is {len(row)}. "
                "Pass its last characters, or cut it into rows."
            )
        row[: len(text)] = tokens.text_ids(text, encoding["vocabulary"])
    return x
