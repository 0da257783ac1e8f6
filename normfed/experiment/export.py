"""A trained model as one file of StableHLO, which needs JAX and none of the code that made it.

`jax.export.deserialize(bytearray(content)).call(x)` gives what `predict(x)` gives, for any number
of examples, on a CPU, a CUDA GPU or a TPU. Its `in_avals` show what it takes:

| Trained on | `x` |
|---|---|
| images, volumes | with a channel axis; uint8 if it was integers in 0..255, else float32 |
| signals, rows | float32 |
| text, token ids | int32 ids, in rows of up to the trained length; `class_names` has their tokens |
| a table | a dict with an array for each column that is a feature |

- The channels are last, unless `data.channel_axis` put them first. Under `data.resize`, images may
  have any size.
- A table's numbers are float32, with NaN for a gap, and dates are days since 1970. A column of text
  is a dict of boolean arrays, one for each category, and one under "" if it had gaps.
- A norm that uses the test batch's statistics takes `evaluation.batch_size` examples at a time.
- Otherwise the examples are computed all at once, so pass as many as fit into the memory.
- Only shapes and types are checked, and not the values.

Refused are features and targets so far from zero that float32 would blur them, a task whose
`predict` cannot be traced, and a model that calls back to Python.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from normfed import user_code
from normfed.adapters.base import Model
from normfed.config.settings import Settings
from normfed.data.new_examples import Form
from normfed.data.storage import FIRST_AXIS
from normfed.errors import InputError
from normfed.tasks import Task
from normfed.workdir import files

PLATFORMS = "cpu", "cuda", "tpu"

# From stored examples, and the mask of the real ones, to their outputs.
Forward = Callable[[jax.Array, jax.Array], jax.Array]
Column = Mapping[str, Any]  # As `data/tables/features.py` describes it.


def write(
    path: str | os.PathLike,
    forward: Forward,
    model: Model,
    form: Form,
    settings: Settings,
    task: Task,
) -> None:
    """Writes the file. `forward` holds the run's scaling, `model` and its weights."""
    _check_precision(form)
    spec, as_stored = _input(form, settings)

    def predict_batch(x: jax.Array, mask: jax.Array) -> jax.Array:
        # A model that squeezes its output would drop the axis of a batch of one.
        outputs = forward(x, mask).reshape(len(x), *model.output_shape)
        return _in_own_units(task, settings.task.kind, outputs)

    # Models and tasks take `len(x)`, which a batch of open size does not have. So both of these
    # ways show them batches of a fixed size.
    def predict(x: PyTree[Array]) -> jax.Array:
        if model.layers.batch_only:
            return _in_batches(predict_batch, as_stored(x), settings.evaluation.batch_size)
        return jax.vmap(lambda one: predict_batch(one[None], jnp.ones(1, bool))[0])(as_stored(x))

    try:
        with user_code.explaining_errors("The model cannot be exported. It fails"):
            content = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(spec).serialize()
    except NotImplementedError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"The model cannot be exported, as JAX lacks this: {cause.rstrip('.')}. Write that "
            "step with jax.numpy."
        ) from error
    try:
        files.write(files.as_path(path), bytes(content))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from error


def _check_precision(form: Form) -> None:
    """`predict` takes such offsets off in float64, which an exported function does not get."""
    encoding = form.encoding or {}
    columns = *encoding.get("columns", ()), *encoding.get("target", {}).get("columns", ())
    far = [f"the column {column['name']!r}" for column in columns if column.get("offset")]
    far += [f"channel {i}" for i, offset in enumerate(encoding.get("offset", ())) if offset]
    if far:
        raise InputError(
            f"The model cannot be exported: {far[0]} lies so far from zero that float32 would "
            "blur it. Subtract a typical value from it in the data, and train again."
        )


def _input(
    form: Form, settings: Settings
) -> tuple[PyTree[jax.ShapeDtypeStruct], Callable[[Any], jax.Array]]:
    """What the file takes, and the function that makes stored examples of that."""
    constraints = [f"time <= {form.shape[0]}"]
    batch, time, height, width = jax.export.symbolic_shape(
        "batch, time, height, width", constraints=constraints if form.inputs == "tokens" else ()
    )
    if columns := (form.encoding or {}).get("columns"):
        numbers = jax.ShapeDtypeStruct((batch,), jnp.float32)
        spec = {column["name"]: _column_spec(column, numbers) for column in columns}
        return spec, functools.partial(_features, columns)
    if form.inputs == "tokens":
        padding = (0, 0), (0, form.shape[0] - time)
        return jax.ShapeDtypeStruct((batch, time), jnp.int32), lambda x: jnp.pad(x, padding)
    *sides, channels = (height, width, form.shape[-1]) if settings.data.resize else form.shape
    if settings.data.channel_axis in FIRST_AXIS:
        first = jax.ShapeDtypeStruct((batch, channels, *sides), form.dtype)
        return first, lambda x: jnp.moveaxis(x, 1, -1)
    return jax.ShapeDtypeStruct((batch, *sides, channels), form.dtype), lambda x: x


def _column_spec(column: Column, numbers: jax.ShapeDtypeStruct) -> PyTree[jax.ShapeDtypeStruct]:
    if column["kind"] == "category":
        return dict.fromkeys(_flags(column), jax.ShapeDtypeStruct(numbers.shape, bool))
    return numbers


def _flags(column: Column) -> list[str]:
    return [*column["categories"], *[""] * column["flags_gaps"]]


def _features(columns: Sequence[Column], table: Mapping[str, PyTree[Array]]) -> jax.Array:
    """What `features.encode` makes of these rows."""
    features = []
    for column in columns:
        values = table[column["name"]]
        if column["kind"] == "category":
            features += [values[name] for name in _flags(column)]
        else:
            gaps = jnp.isnan(values)
            features += [jnp.where(gaps, column["fill"], values), *[gaps] * column["flags_gaps"]]
    return jnp.stack(features, -1, dtype=jnp.float32)


def _in_batches(forward: Forward, x: jax.Array, size: int) -> jax.Array:
    """Cuts the examples into the same batches as `predict`, and pads the last."""
    count = x.shape[0]
    indices = jnp.arange((count + size - 1) // size * size).reshape(-1, size)
    outputs = jax.lax.map(lambda i: forward(x[jnp.where(i < count, i, i[0])], i < count), indices)
    examples = jnp.arange(count)
    return outputs[examples // size, examples % size]


def _in_own_units(task: Task, kind: str, outputs: Any) -> jax.Array:
    try:
        with jax.numpy_rank_promotion("allow"):  # It is written for NumPy.
            return jnp.asarray(task.predict(outputs))
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"The model cannot be exported: the `predict` of task.kind={kind} cannot be traced. "
            "Write it with jax.numpy."
        ) from error
