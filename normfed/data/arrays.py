"""Checks arrays and brings them to the form of a `Dataset`, for the user and for the readers."""

import mmap

import numpy as np
from absl import logging
from numpy.typing import ArrayLike, DTypeLike

from normfed.data import targets, tokens
from normfed.data.dataset import INPUTS, LABELS, Dataset, Split, hold_out, select
from normfed.data.labels import check_classes, encode
from normfed.data.limits import check_size
from normfed.errors import InputError, look_up
from normfed.rules import CURRENT, Rules

_TEST_FRACTION = 0.2
_USUAL_CHANNELS = (1, 3, 4)

_Arrays = dict[str, np.ndarray]


def from_arrays(
    x_train: ArrayLike,
    y_train: ArrayLike | None = None,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    client_train: ArrayLike | None = None,
    client_test: ArrayLike | None = None,
    *,
    channel_axis: int | None = None,
    labels: str | None = None,
    inputs: str | None = None,
    rules: Rules = CURRENT,
) -> Dataset:
    """Makes a data set from arrays, or says what is wrong with them.

    Args:
      x_train: images, with or without a channel axis, rows of features, or rows of token ids.
        Pixels that are all integers in 0..255 become uint8, and other numbers float32.
      y_train: the targets, as `labels` describes them.
      x_test: without it, a fixed 20% of the training examples become the test split. To predict
        tokens, these are each client's last rows.
      y_test: the labels of `x_test`.
      client_train: each example's owner, a number or a string, for the `natural` partition.
      client_test: the owners of the test examples.
      channel_axis: 1 or -1, for examples with a channel axis. By default it is the last,
        unless only axis 1 has size 1, 3 or 4.
      labels: what the targets are. By default it is judged from them; `Dataset.labels` tells.
        `classes`: whole numbers, strings or one-hot rows, which are renumbered from 0.
        `flags`: a row of zeros and ones for each example, stored as int32.
        `numbers`: one number or a row of them, stored as float32 (examples, outputs).
        `tokens`: the token after each position, or after each row. Without `y_train`, they are
        taken from `x_train`, whose rows become one shorter. The id 0 is padding.
        `arrays`: anything else, such as segmentation masks, stored as int32 or float32.
      inputs: `pixels`, `table` or `tokens`. By default, rows are a `table` unless the labels are
        classes or tokens.
      rules: those of a stored run.
    """
    if channel_axis not in (None, 1, -3, 3, -1):
        raise InputError(f"data.channel_axis={channel_axis} must be 1 (first) or -1 (last).")
    xs = given(x_train=x_train, x_test=x_test)
    ys = given(y_train=y_train, y_test=y_test)
    owners = given(client_train=client_train, client_test=client_test)
    if labels is None and "y_train" in ys:
        labels = targets.judge(ys["y_train"])
    labels = labels or ("tokens" if inputs == "tokens" else "classes")
    inputs = _check_kinds(labels, inputs)
    if labels == "tokens" and not ys:
        xs, ys = tokens.shift(xs)
    _check_complete({*xs, *ys, *owners})

    if not inputs:
        # Rows with classes count as pixels, as they did before there were tables.
        inputs = "table" if xs["x_train"].ndim <= 2 and labels != "classes" else "pixels"
        _warn_of_possible_tokens(xs["x_train"], inputs)
    xs = _examples(xs, inputs, channel_axis)
    owners, client_names = encode(owners)
    if labels == "tokens":
        _check_lengths(xs, ys)
        xs, ys, class_names = tokens.with_targets(xs, ys)
    else:
        ys, class_names = targets.encode(ys, labels)
    _check_lengths(xs, ys | owners)
    if labels == "classes":
        check_classes(ys, class_names)

    train = Split(xs["x_train"], ys["y_train"], owners.get("client_train"))
    if labels == "tokens" and not (has_target := np.count_nonzero(train.y, axis=1) > 0).all():
        # A row of nothing but padding would still add to its client's weight and steps.
        train = select(train, has_target)
    if "x_test" in xs:
        test = Split(xs["x_test"], ys["y_test"], owners.get("client_test"))
    else:
        is_text = labels == "tokens"
        train, test = (
            tokens.last_fifth(train) if is_text else hold_out(train, _TEST_FRACTION, 0, rules)
        )
        logging.warning(
            "The data has no test split: holding out %d of its %d examples, the same in every run.",
            len(test.y),
            len(ys["y_train"]),
        )
    return Dataset(train, test, class_names, client_names, inputs, labels=labels)


def _check_kinds(labels: str, inputs: str | None) -> str | None:
    """Returns the kind of the inputs, if it is given or follows from the labels."""
    look_up("labels", labels, dict.fromkeys(LABELS))
    if inputs:
        look_up("inputs", inputs, dict.fromkeys(INPUTS))
    if labels == "tokens" and inputs not in (None, "tokens"):
        raise InputError(f"The next token is predicted from tokens, not from inputs={inputs!r}.")
    return "tokens" if labels == "tokens" else inputs


def _examples(xs: _Arrays, inputs: str, channel_axis: int | None) -> _Arrays:
    """Returns the examples in the shape and type in which they are stored."""
    if inputs == "tokens":
        xs = {key: tokens.as_ids(key, x) for key, x in xs.items()}
    else:
        xs = {key: channels_last(key, x, channel_axis) for key, x in xs.items()}
    shape = xs["x_train"].shape
    if len({x.shape[1:] for x in xs.values()}) > 1:
        raise InputError(
            f"Training examples have shape {shape[1:]} but test examples "
            f"{xs['x_test'].shape[1:]}. Save both splits alike."
        )
    if inputs != "pixels" and len(shape) != 2:
        raise InputError(f"x_train has shape {shape}, but inputs={inputs!r} needs two axes.")
    if inputs == "tokens":
        return xs
    for key, x in xs.items():
        if not np.can_cast(x.dtype, np.float32, "same_kind"):
            raise InputError(f"{key} has type {x.dtype}; examples must be real numbers.")
    return _as_float32(xs) if inputs == "table" else _stored_type(xs)


def given(**values: ArrayLike | None) -> _Arrays:
    """Returns those of the values that are not None as arrays, or says why one cannot be."""
    arrays = {}
    for key, value in values.items():
        if value is None:
            continue
        try:
            array = np.asarray(value)
            if array.dtype == object:  # as pandas hands over strings and mixed columns
                items, array = array, np.array(array.tolist())
                # Among strings, a NaN would otherwise become the word "nan".
                if array.dtype == object or (array.dtype.kind == "U" and (items != items).any()):
                    array = items
        except ValueError:
            raise InputError(f"The items of {key} differ in size; make them one size.") from None
        if array.dtype == object:
            raise InputError(f"{key} holds missing values or objects, not numbers or strings.")
        if array.size == 0:
            raise InputError(f"{key} is empty: it has shape {array.shape}.")
        arrays[key] = array
    return arrays


def _check_complete(keys: set[str]) -> None:
    for key, needed in [
        ("x_train", "y_train"),
        ("y_train", "x_train"),
        ("x_test", "y_test"),
        ("y_test", "x_test"),
        ("client_test", "x_test"),
        ("client_test", "client_train"),
    ]:
        if key in keys and needed not in keys:
            raise InputError(f"The data has {key} but no {needed}.")


def channels_last(key: str, x: np.ndarray, channel_axis: int | None) -> np.ndarray:
    if not 1 <= x.ndim <= 4:
        raise InputError(
            f"{key} has shape {x.shape}; it must be (examples, features), (examples, height, "
            "width), or the latter with a channel axis."
        )
    if x.ndim in (1, 3):
        return x[..., None]
    if x.ndim == 2:
        return x
    if channel_axis is None:
        channels_first = x.shape[1] in _USUAL_CHANNELS and x.shape[3] not in _USUAL_CHANNELS
        channel_axis = 1 if channels_first else -1
    return np.moveaxis(x, channel_axis, -1)


def _stored_type(xs: _Arrays) -> _Arrays:
    """Casts all splits to one type, since the type decides how they are scaled."""
    if len({x.dtype.kind in "iu" for x in xs.values()}) > 1:
        raise InputError(
            f"x_train is {xs['x_train'].dtype} but x_test is {xs['x_test'].dtype}, so they may be "
            "on different scales. Save both with one type."
        )
    check_size(sum(x.size for x in xs.values() if not _stays_mapped(x, x.dtype)), "The data")
    if all(x.dtype == bool for x in xs.values()):
        xs = {key: x * np.uint8(255) for key, x in xs.items()}
    if all(map(_fits_uint8, xs.values())):
        xs = {key: np.ascontiguousarray(x, np.uint8) for key, x in xs.items()}
    else:
        xs = _as_float32(xs)
    _warn_of_odd_range(xs["x_train"])
    return xs


def _as_float32(xs: _Arrays) -> _Arrays:
    check_size(sum(4 * x.size for x in xs.values() if not _stays_mapped(x, "f4")), "The data")
    return {key: targets.finite_float32(key, x) for key, x in xs.items()}


def _stays_mapped(x: np.ndarray, dtype: DTypeLike) -> bool:
    """Whether `x` is a view of a file, and can be stored as `dtype` without a copy."""
    owner: object = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    as_it_is = x.flags.c_contiguous and x.dtype == dtype and x.dtype in (np.uint8, np.float32)
    return as_it_is and isinstance(owner, mmap.mmap)


def _fits_uint8(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 or (x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255)


def _warn_of_possible_tokens(x: np.ndarray, inputs: str) -> None:
    if x.ndim == 2 and x.dtype.kind in "iu" and x.itemsize > 1 and x.min() >= 0:
        logging.warning(
            "x_train has rows of whole numbers, which are read as %s. If they are token ids, set "
            "task.kind=next_token, or name the array tokens_train for another task.",
            "pixels" if inputs == "pixels" else "quantities",
        )


def _warn_of_odd_range(x: np.ndarray) -> None:
    """Warns of tiny integers and large floats, which train badly under the default scaling."""
    largest = x.max()
    if x.dtype == np.uint8 and largest < 32:
        cause = "integers are taken to span 0..255"
    elif x.dtype == np.float32 and largest > 100:
        cause = "floats are used as they are"
    else:
        return
    logging.warning(
        "The largest value in x_train is %g, and by default %s. Consider data.scaling=standard.",
        largest,
        cause,
    )


def _check_lengths(xs: _Arrays, columns: _Arrays) -> None:
    for key, column in columns.items():
        x_key = "x_" + key.partition("_")[2]
        if len(column) != len(xs[x_key]):
            raise InputError(
                f"{x_key} has {len(xs[x_key])} examples but {key} has {len(column)}; "
                "the lengths of their first axes must agree."
            )
