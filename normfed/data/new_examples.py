"""Brings new examples and labels into the form of the data set that a model was trained on."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging
from jaxtyping import Real, Shaped

from normfed.data import arrays, labels, sources, storage, targets, tokens
from normfed.data.dataset import Encoding, Split
from normfed.data.encoding import encode
from normfed.errors import InputError


class Form(NamedTuple):
    """What a data set's examples are like.

    Attributes:
      inputs: `pixels`, `table` or `tokens`.
      shape: that of one stored example.
      dtype: the name of its type.
      class_names: the name of each of the model's outputs.
      encoding: how rows or text became examples, if they did.
    """

    inputs: str
    shape: Sequence[int]
    dtype: str
    class_names: Sequence[str]
    encoding: Encoding | None


def as_inputs(
    x: Any, form: Form, channel_axis: int | None = None, resized: bool = False
) -> Real[np.ndarray, "examples *features"]:
    """Returns unscaled examples. If they will be `resized`, images may have any size."""
    if _is_table(form) or (_has_vocabulary(form) and _is_text(x)):
        return encode(x, form.encoding or {})
    (array,) = arrays.given(x=x).values()
    if form.inputs == "tokens":
        if array.ndim != 2 or array.shape[1] > form.shape[0]:
            raise InputError(f"x has shape {array.shape}, but must be rows of {form.shape[0]} ids.")
        return _padded(_known_ids("x", array, form), form)
    if array.dtype.kind not in "biuf":
        raise InputError(f"x has type {array.dtype}, but the model was trained on numbers.")
    examples = storage.channels_last("x", array, channel_axis, len(form.shape) + 1)
    compared = slice(-1, None) if resized and examples.ndim == 4 else slice(1, None)
    if examples.shape[compared] != (0, *form.shape)[compared]:
        raise InputError(
            f"x has shape {array.shape}, but the model was trained on examples of shape "
            f"{tuple(form.shape)}. The first axis must count the examples, even if there is one."
        )
    if form.encoding and "offset" in form.encoding:
        return targets.finite_float32("x", encode(examples, form.encoding))
    return _on_the_same_scale(examples, form)


def as_labels(y: object, form: Form, kind: str) -> Shaped[np.ndarray, "examples *labels"]:
    """Returns labels of this kind as they are stored. Classes are given by their names."""
    if form.encoding and _is_table(form) and not (kind == "classes" and _is_coded(y, form)):
        from normfed.data.tables import new_rows  # pandas is slow to import.

        return new_rows.as_targets(y, form.encoding, kind, form.class_names)
    (array,) = arrays.given(y=y).values()
    if kind == "tokens":
        return _padded(_known_ids("y", array, form), form)
    if kind != "classes":
        stored = targets.encode({"y_train": array}, kind)[0]["y_train"]
        if kind != "arrays" and stored.shape[1] != len(form.class_names):
            raise InputError(
                f"y has shape {array.shape}, but the model has {len(form.class_names)} output(s)."
            )
        return stored
    codes, names = labels.encode({"y": array})
    if array.ndim == 2 and array.shape[1] == len(form.class_names):
        return array.argmax(1).astype(np.int32)  # `encode` has checked that the rows are one-hot.
    return _positions(names, form)[codes["y"]]


def in_own_units(predictions: np.ndarray, form: Form) -> np.ndarray:
    """Gives a table's targets back the offset that kept them apart in float32."""
    columns = (form.encoding or {}).get("target", {}).get("columns", [])
    offsets = np.array([column.get("offset", 0) for column in columns])
    return predictions + offsets if offsets.any() else predictions


def with_labels(x: Any, form: Form, kind: str, target: str, client_feature: str = "") -> Split:
    """Returns the examples of a table that holds its targets, or of text, which is its own."""
    from normfed.data.tables import new_rows  # pandas is slow to import.

    if form.encoding and _is_table(form):
        return new_rows.with_targets(x, form.encoding, target, kind, form.class_names)
    if kind != "tokens":
        raise InputError("Give the labels of these examples as y.")
    if form.encoding and _has_vocabulary(form) and _holds_rows(x):
        return tokens.as_rows(new_rows.texts(x, target, client_feature), form.encoding)
    if form.encoding and _has_vocabulary(form) and _is_text(x):
        return tokens.as_rows([x] if isinstance(x, str) else x, form.encoding)
    xs, ys = tokens.shift(arrays.given(x=x))
    return Split(as_inputs(xs["x"], form), as_labels(ys["y"], form, kind))


def read(name: str, form: Form, text_clients: str = "", **source: Any) -> Split:
    """Reads the test split of other data, or all of it if it has none.

    `source` has the arguments of `data.load`, and `text_clients` the columns that may divide a
    table's text among its clients.
    """
    kind, target = source["labels"], source["target"]
    if tables := sources.find_tables(name, target):
        if not (_is_table(form) or _has_vocabulary(form)):
            raise InputError(f"{name} is a table, but the model was not trained on one.")
        return with_labels(tables[-1], form, kind, target, text_clients)
    if _is_table(form):
        raise InputError(f"The model was trained on a table, but {name} is none.")
    if not sources.find_parquet_images(name):
        source |= {"target": "", "drop": ""}
    source |= {"public": "", "unseen": "", "encoding": form.encoding or {}}
    other = sources.load(name, hold_out=False, **source)
    if _has_vocabulary(form._replace(encoding=other.encoding)) and not _has_vocabulary(form):
        raise InputError(f"{name} is text, but the model was trained on token ids of your own.")
    x, y = other.test.x, other.test.y
    if kind == "classes":
        held = np.unique(y)
        y = _positions([other.class_names[i] for i in held], form)[np.searchsorted(held, y)]
    elif kind != "arrays":
        y = as_labels(y, form, kind)
    # `load` has applied the encoding.
    return Split(as_inputs(x, form._replace(encoding=None), -1, source["resize"] > 0), y)


def _is_table(form: Form) -> bool:
    return "columns" in (form.encoding or {})


def _has_vocabulary(form: Form) -> bool:
    return "vocabulary" in (form.encoding or {})


def _is_text(x: Any) -> bool:
    return isinstance(x, str) or isinstance(next(iter(x), ""), str)


def _holds_rows(x: Any) -> bool:
    """Whether `x` is a table of text, and not the text itself."""
    if isinstance(x, str):
        return os.path.isfile(os.path.expanduser(x)) and bool(sources.find_tables(x, ""))
    is_table = isinstance(x, os.PathLike | Mapping) or hasattr(x, "columns")
    return is_table or isinstance(next(iter(x), None), Mapping)


def _is_coded(y: object, form: Form) -> bool:
    """Whether classes come as one-hot rows, or as booleans for 0 and 1."""
    array = np.asarray(y, object)
    is_boolean = array.size > 0 and isinstance(array.flat[0], bool | np.bool_)
    return (array.ndim == 2 and array.shape[1] > 1) or (is_boolean and "1" in form.class_names)


def _known_ids(key: str, array: np.ndarray, form: Form) -> np.ndarray:
    ids = tokens.as_ids(key, array)
    if ids.max() >= len(form.class_names):
        last = len(form.class_names) - 1
        raise InputError(f"{key} holds the id {ids.max()}, but the model knows 0 to {last}.")
    return ids


def _padded(ids: np.ndarray, form: Form) -> np.ndarray:
    if ids.ndim != 2 or ids.shape[1] > form.shape[0]:
        raise InputError(f"The ids have shape {ids.shape}, but must be rows of {form.shape[0]}.")
    return np.pad(ids, [(0, 0), (0, form.shape[0] - ids.shape[1])])


def _on_the_same_scale(x: np.ndarray, form: Form) -> np.ndarray:
    """The type of the training images decided their scaling, so new ones must agree with it."""
    if form.dtype == "uint8":
        x = x * np.uint8(255) if x.dtype == bool else x
        if x.min() < 0 or x.max() > 255 or (x.dtype.kind == "f" and 0 < x.max() <= 1):
            raise InputError(
                f"x runs from {x.min():g} to {x.max():g}, but the model was trained on values from "
                "0 to 255. Give them unscaled: the run's own scaling is applied."
            )
        if x.dtype.kind in "iu":
            return x.astype(np.uint8, copy=False)
    elif x.dtype == np.uint8 and x.ndim >= 4:
        raise InputError(
            "x is uint8, but the model was trained on floats, which may be on another scale. "
            "Convert x as the training images were."
        )
    return targets.finite_float32("x", x)


def _positions(names: Sequence[str], form: Form) -> np.ndarray:
    """The model's output for each name. Letter case counts only if it tells classes apart."""
    from normfed.data.tables.cells import name_key

    known: dict[str, int] = {}
    keys = [name_key(name).casefold() for name in form.class_names]
    if len(set(keys)) == len(keys):
        known = {key: i for i, key in enumerate(keys)}
    exact = {name: i for i, name in enumerate(form.class_names)}
    found = [exact.get(name, known.get(name_key(name).casefold(), -1)) for name in names]
    # Arrays of labels usually hold positions. A table's 0 and 1 could mean its classes either way.
    are_positions = set(names) <= set(map(str, range(len(keys))))
    if are_positions and not _is_table(form) and not any(key.isdecimal() for key in keys):
        pairs = (f"{i} as {name}" for i, name in enumerate(form.class_names))
        logging.info("Reading the labels as positions: %s.", labels.abridge(pairs, 4))
        return np.array(names, np.int32)
    if unknown := [name for name, i in zip(names, found, strict=True) if i < 0]:
        raise InputError(
            f"The model was not trained on the labels {labels.abridge(unknown)}. It knows: "
            f"{labels.abridge(form.class_names)}."
        )
    return np.array(found, np.int32)
