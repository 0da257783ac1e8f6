"""Turns new raw rows or text into examples, in the way that a data set's own were made."""

from typing import Any

import numpy as np

from normfed.data import tokens
from normfed.data.dataset import Encoding
from normfed.errors import InputError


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
