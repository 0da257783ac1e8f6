"""Checks the arguments that the ops share, and brings each to one form."""

import operator
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

Axes = int | Sequence[int]
AxisName = Hashable | tuple[Hashable, ...]
IndexGroups = Sequence[Sequence[int]]
Shape = tuple[int, ...]


def wide_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the type in which to compute statistics of `dtype` values: at least float32."""
    dtype = jnp.dtype(dtype)
    # `jnp.promote_types` would do this too, but it refuses the 8-bit floats.
    if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4:
        return dtype
    return jnp.dtype(jnp.float32)


def widen(x: ArrayLike) -> jax.Array:
    """Returns `x` in at least float32."""
    x = jnp.asarray(x)
    return x.astype(wide_dtype(x.dtype))


def output_dtype(x: jax.Array) -> jnp.dtype:
    """A floating input keeps its type; integers and booleans become float32."""
    return x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else wide_dtype(x.dtype)


def as_axes(name: str, axes: Axes, shape: Shape) -> tuple[int, ...]:
    """Returns the user's argument `name` as sorted, distinct, non-negative axes of `shape`."""
    rank = len(shape)
    try:
        listed = [operator.index(a) for a in (axes if isinstance(axes, Iterable) else [axes])]
    except TypeError:
        raise TypeError(f"{name}={axes!r} must be an integer or a tuple of integers.") from None
    if any(not -rank <= axis < rank for axis in listed):
        valid = f"axes from {-rank} to {rank - 1}" if rank else "an input with at least one axis"
        raise ValueError(f"{name}={axes!r} is out of range for shape {shape}: use {valid}.")
    return tuple(sorted({axis % rank for axis in listed}))


def as_axis_name(axis_name: AxisName | list[Hashable] | None) -> AxisName | None:
    """Turns a list of axis names into a tuple, since static arguments of `jit` are hashed."""
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def other_axes(axes: Sequence[int], shape: Shape) -> tuple[int, ...]:
    """Returns the axes of `shape` that are not among `axes`."""
    return tuple(axis for axis in range(len(shape)) if axis not in axes)


def broadcasts_to(small: Shape, shape: Shape) -> bool:
    """Returns whether an array of shape `small` broadcasts to `shape` without enlarging it."""
    pairs = zip(reversed(small), reversed(shape), strict=False)
    return len(small) <= len(shape) and all(a in (1, b) for a, b in pairs)


def as_mask(mask: ArrayLike | None, shape: Shape) -> jax.Array | None:
    """Returns a boolean mask of the input's rank. It is not broadcast, so that it stays small."""
    if mask is None:
        return None
    mask = jnp.asarray(mask).astype(bool)
    if not broadcasts_to(mask.shape, shape):
        example = (*shape[:1], *[1] * (len(shape) - 1))
        raise ValueError(
            f"mask has shape {mask.shape}, which does not broadcast to the input's {shape}. Axes "
            f"are matched from the right: one flag per example has shape {example}."
        )
    return jnp.expand_dims(mask, range(len(shape) - mask.ndim))


def per_channel(name: str, value: ArrayLike, channel_axes: Shape, shape: Shape) -> jax.Array:
    """Returns one value per channel in at least float32, shaped to broadcast against the input."""
    value = widen(value)
    channels = tuple(shape[axis] for axis in channel_axes)
    aligned = tuple(size if axis in channel_axes else 1 for axis, size in enumerate(shape))
    if value.ndim == 0:
        value = jnp.broadcast_to(value, channels)
    if value.shape not in (channels, aligned):
        raise ValueError(
            f"{name} has shape {value.shape}, but needs one value per channel: shape {channels} "
            f"for an input of shape {shape} with its channels on axes {channel_axes}."
        )
    return value.reshape(aligned)


def check_not_negative(**values: ArrayLike | None) -> None:
    """Checks Python numbers. A traced value is not known yet, so it is accepted."""
    for name, value in values.items():
        if isinstance(value, int | float) and not value >= 0:
            raise ValueError(f"{name}={value} must be 0 or more.")


def check_limits(r_max: ArrayLike, d_max: ArrayLike) -> None:
    """Checks the limits of batch renormalization."""
    if isinstance(r_max, int | float) and not r_max >= 1:
        raise ValueError(f"r_max={r_max} must be 1 or more.")
    check_not_negative(d_max=d_max)


def check_divides(name: str, value: int, channels: int) -> None:
    """Checks a number of groups, or their size, against the number of channels."""
    if not hasattr(value, "__index__") or value <= 0 or channels % value:
        divisors = ", ".join(str(d) for d in range(1, channels + 1) if channels % d == 0)
        raise ValueError(
            f"{name}={value!r} must be an integer that divides the {channels} channels: "
            f"use one of {divisors}."
        )
