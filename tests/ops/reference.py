"""The norms in float64 NumPy, written from their formulas, and what the tests share."""

import functools

import jax
import numpy as np
from hypothesis import settings

from normfed import ops

# The examples are few, because every new shape costs a compilation, and the same in every run.
quick = settings(max_examples=8, derandomize=True, database=None, deadline=None)

close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5, equal_nan=False)


def cheap_jit(f, **kwargs):
    """`jax.jit` at a quarter of the compile time, for tests that are not about rounding."""
    return jax.jit(f, compiler_options=_cheap_options(), **kwargs)


def cheap_pmap(f, axis_name):
    """`jax.pmap`, compiled like `cheap_jit`."""

    @functools.cache
    def compiled(*shapes):
        return jax.pmap(f, axis_name).lower(*shapes).compile(_cheap_options())

    return lambda *args: compiled(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args))(*args)


def cheap_call(f, *args, **settings):
    """Calls `f` as one program. An eager call would compile each of its operations alone."""
    return cheap_jit(functools.partial(f, **settings))(*args)


@functools.cache
def _cheap_options():
    options = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    cheaper = {**options, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda x: x).lower(0).compile(cheaper)
    except jax.errors.JaxRuntimeError:  # newer versions of XLA have dropped the option
        return options
    return cheaper


def trees_close(actual, expected, **tolerances):
    jax.tree.map(functools.partial(close, **tolerances), actual, expected)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def moments(x, axes, mask=True):
    """Count, mean and biased variance, with the reduced axes kept."""
    mask = np.broadcast_to(mask, x.shape)
    x = np.where(mask, x.astype(np.float64), 0)
    count = mask.sum(axes, keepdims=True)
    mean = x.sum(axes, keepdims=True) / np.maximum(count, 1)
    var = (mask * (x - mean) ** 2).sum(axes, keepdims=True) / np.maximum(count, 1)
    return count, mean, var


def norm(name, x, scale=1.0, *, mask=True, epsilon=1e-5, ddof=0):
    """Channels last, with two groups for group norm. Zero where masked."""
    mask = np.broadcast_to(mask, x.shape)
    x = np.where(mask, x.astype(np.float64), 0)
    if name == "group":
        halves = zip(np.split(x, 2, -1), np.split(mask, 2, -1), strict=True)
        parts = [norm("layer", h, mask=m, epsilon=epsilon, ddof=ddof) for h, m in halves]
        return scale * np.concatenate(parts, -1)
    every = tuple(range(x.ndim))
    axes = {"batch": every[:-1], "instance": every[1:-1], "feature": every[-1:]}.get(
        name, every[1:]
    )
    count, mean, var = moments(x, axes, mask)
    if name in ("rms", "feature"):
        mean, var = 0, var + mean**2
    var = var * count / np.maximum(count - ddof, 1)
    return mask * scale * (x - mean) / np.sqrt(var + epsilon)


def _after_batch(x):
    return tuple(range(1, x.ndim))


# The five ops under one signature, to match `norm`.
NORMS = {
    "batch": lambda x, *a, **k: ops.batch_norm(x, *a, **k)[0],
    "layer": lambda x, *a, **k: ops.layer_norm(x, *a, axes=_after_batch(x), **k),
    "instance": ops.instance_norm,
    "group": functools.partial(ops.group_norm, num_groups=2),
    "rms": lambda x, *a, **k: ops.rms_norm(x, *a, axes=_after_batch(x), **k),
}
CENTERING = ["batch", "layer", "instance", "group"]
