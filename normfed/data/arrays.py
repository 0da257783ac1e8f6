"""Checks arrays and brings them to the form of a `Dataset`, for the user and for the readers."""

import dataclasses
import functools

import numpy as np
from absl import logging
from jaxtyping import Shaped
from numpy.typing import ArrayLike

from normfed.config.rules import CURRENT, Rules
from normfed.data import groups, storage, targets, tokens, unseen_arrays
from normfed.data.dataset import (
    INPUTS,
    LABELS,
    Dataset,
    Encoding,
    Split,
    hold_out,
    renumbered,
    select,
)
from normfed.data.labels import check_classes, encode
from normfed.errors import InputError, look_up

_TEST_FRACTION = 0.2
_PHRASE = 7  # Rows of up to this many tokens recur by nature.

_Arrays = dict[str, np.ndarray]


def from_arrays(
    x_train: Shaped[np.ndarray, "train *features"] | ArrayLike,
    y_train: Shaped[np.ndarray, "train *labels"] | ArrayLike | None = None,
    x_test: Shaped[np.ndarray, "test *features"] | ArrayLike | None = None,
    y_test: Shaped[np.ndarray, "test *labels"] | ArrayLike | None = None,
    client_train: Shaped[np.ndarray, " train"] | ArrayLike | None = None,
    client_test: Shaped[np.ndarray, " test"] | ArrayLike | None = None,
    *,
    channel_axis: int | None = None,
    labels: str | None = None,
    inputs: str | None = None,
    rules: Rules = CURRENT,
    encoding: Encoding | None = None,
    unseen: str = "",
) -> Dataset:
    """Makes a data set from arrays, or says what is wrong with them.

    Args:
      x_train: images, signals, volumes, rows of features, or rows of token ids. Pixels that are
        all integers in 0..255 become uint8, and other numbers float32.
      y_train: the targets, as `labels` describes them.
      x_test: without it, a fixed 20% of the training examples become the test split. To predict
        tokens, these are each client's last rows.
      y_test: the labels of `x_test`.
      client_train: each example's owner, a number or a string, for the `natural` partition.
      client_test: the owners of the test examples.
      channel_axis: 1 or -1, for examples with a channel axis. With it, an array of three axes holds
        signals, and one of four holds images. By default that is judged from the shape.
      labels: what the targets are. By default it is judged from them; `Dataset.labels` tells.
        `classes`: whole numbers, strings or one-hot rows, which are renumbered from 0.
        `flags`: a row of zeros and ones for each example, stored as int32.
        `numbers`: one number or a row of them, stored as float32 (examples, outputs).
        `tokens`: the token after each position, or after each row. Without `y_train`, they are
        taken from `x_train`, whose rows become one shorter. The id 0 is padding.
        `arrays`: anything else, such as segmentation masks, stored as int32 or float32.
      inputs: `pixels`, `table` or `tokens`. By default, rows are a `table`, unless they are
        flattened images or the labels are tokens.
      rules: those of a stored run.
      encoding: that of another data set, whose offsets these examples then get; `{}` for none.
      unseen: the clients to set apart in `Dataset.unseen`, as in `partition.unseen`.
    """
    arrays = x_train, y_train, x_test, y_test, client_train, client_test
    remake = functools.partial(
        from_arrays, *arrays, channel_axis=channel_axis, labels=labels, inputs=inputs, rules=rules
    )
    if channel_axis not in (None, 1, 2, 3, -1, -2, -3, -4):
        raise InputError(f"data.channel_axis={channel_axis} must be 1 (first) or -1 (last).")
    xs = given(x_train=x_train, x_test=x_test)
    ys = given(y_train=y_train, y_test=y_test)
    owners = given(client_train=client_train, client_test=client_test)
    if unseen and "client_train" in owners:
        _check_complete({*xs, *owners, *(ys or (key.replace("x", "y") for key in xs))})
        _check_lengths(xs, ys | owners)
        ours, theirs, rows = unseen_arrays.divided(xs | ys | owners, unseen)
        dataset = remake.func(**ours, **remake.keywords, encoding=encoding)
        dataset = renumbered(dataset, rows, len(xs["x_train"]))
        apart = unseen_arrays.read(theirs, dataset, channel_axis) if theirs else None
        return dataclasses.replace(dataset, unseen=apart).made_by(remake)
    labels = labels or _judge_labels(xs["x_train"], ys.get("y_train"), inputs)
    inputs = _check_kinds(labels, inputs)
    if labels == "tokens" and not ys:
        xs, ys = tokens.shift(xs)
    _check_complete({*xs, *ys, *owners})

    ndim = storage.stored_axes(xs["x_train"], channel_axis, inputs, rules)
    if not inputs and rules.judge_arrays:
        inputs = storage.judge(xs["x_train"])
    elif not inputs:
        inputs = "table" if xs["x_train"].ndim <= 2 and labels != "classes" else "pixels"
    xs = storage.shaped(xs, inputs, channel_axis, ndim)
    if encoding is None and inputs != "tokens" and rules.center_before_rounding:
        encoding = storage.fit_offset(xs["x_train"])
    if inputs == "table" or ndim == 3:
        xs = storage.as_float32(xs, encoding)
    elif inputs == "pixels":
        xs = storage.as_pixels(xs, encoding)
    owners, client_names = encode(owners)
    if labels == "tokens":
        _check_lengths(xs, ys)
        xs, ys, class_names = tokens.with_targets(xs, ys)
    else:
        if labels == "numbers" and rules.center_before_rounding:
            targets.check_precision(ys["y_train"])
        ys, class_names = targets.encode(ys, labels)
    _check_lengths(xs, ys | owners)
    if labels == "classes":
        check_classes(ys, class_names)

    rows = np.arange(len(xs["x_train"]))
    train = Split(xs["x_train"], ys["y_train"], owners.get("client_train"), row=rows)
    if labels == "tokens" and not (has_target := np.count_nonzero(train.y, axis=1) > 0).all():
        # A row of nothing but padding would still add to its client's weight and steps.
        train = select(train, has_target)
    if "x_test" in xs:
        test = Split(xs["x_test"], ys["y_test"], owners.get("client_test"))
    else:
        train, test = _hold_out(train, labels, rules)
        logging.warning(
            "The data has no test split: holding out %d of its %d examples, the same in every run.",
            len(test.y),
            len(ys["y_train"]),
        )
    return Dataset(
        train,
        test,
        class_names,
        client_names,
        inputs,
        encoding or None,
        labels,
        classes_listed=False,
        source_rows=len(rows),
    ).made_by(remake)


def _check_kinds(labels: str, inputs: str | None) -> str | None:
    """Returns the kind of the inputs, if it is given or follows from the labels."""
    look_up("labels", labels, dict.fromkeys(LABELS))
    if inputs:
        look_up("inputs", inputs, dict.fromkeys(INPUTS))
    if labels == "tokens" and inputs not in (None, "tokens"):
        raise InputError(f"The next token is predicted from tokens, not from inputs={inputs!r}.")
    return "tokens" if labels == "tokens" else inputs


def _judge_labels(x: np.ndarray, y: np.ndarray | None, inputs: str | None) -> str:
    if y is None:
        return "tokens" if inputs == "tokens" else "classes"
    are_alike = x.ndim == 2 and x.shape == y.shape and x.shape[1] > 1 and x.dtype.kind in "iu"
    if are_alike and (inputs == "tokens" or np.array_equal(x[:, 1:], y[:, :-1])):
        return "tokens"
    return targets.judge(y)


def _hold_out(split: Split, labels: str, rules: Rules) -> tuple[Split, Split]:
    if labels != "tokens":
        return hold_out(split, _TEST_FRACTION, 0, rules)
    used = split.x.any(axis=0)  # More padding must not change the split.
    may_be_copies = rules.keep_copies_together and used.sum() > _PHRASE
    copies = groups.copies(split.x[:, used], split.y) if may_be_copies else None
    if copies is None:
        return tokens.last_fifth(split)
    # Each row goes where its first copy does.
    firsts = select(split._replace(x=copies), np.unique(copies, return_index=True)[1])
    held = np.isin(copies, tokens.last_fifth(firsts)[1].x)
    return select(split, ~held), select(split, held)


def given(**values: object) -> _Arrays:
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


def _check_lengths(xs: _Arrays, columns: _Arrays) -> None:
    for key, column in columns.items():
        x_key = "x_" + key.partition("_")[2]
        if len(column) != len(xs[x_key]):
            raise InputError(
                f"{x_key} has {len(xs[x_key])} examples but {key} has {len(column)}; "
                "the lengths of their first axes must agree."
            )
