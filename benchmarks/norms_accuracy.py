"""Measures where Flax's normalization layers and normfed's differ, as a Markdown table.

    python benchmarks/norms_accuracy.py

An error is the largest absolute difference from float64 NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax
import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np

import normfed.linen
import normfed.nnx

X = np.random.default_rng(0).normal(size=(8, 4, 4, 64)).astype(np.float32)


def error(y: Any, x: np.ndarray) -> str:
    """Returns how far `y` is from the exact normalization of `x` over its last axis."""
    x = x.astype(np.float64)
    exact = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return f"{np.abs(np.asarray(y, np.float64).reshape(x.shape) - exact).max():.2g}"


def call(layer: flax.linen.Module, x: Any, mask: Any = None) -> tuple[jax.Array, Any]:
    variables = layer.init(jax.random.key(0), x)
    return layer.apply(variables, x, mask=mask, mutable=["batch_stats"])


def large_mean(linen: Any, nnx: Any, mean: float, fast: bool = True) -> str:
    return error(call(linen.LayerNorm(use_fast_variance=fast), X + mean)[0], X + mean)


def device_mean(linen: Any, nnx: Any, mask: list[list[int]]) -> str:
    layer = linen.BatchNorm(use_running_average=False, momentum=0, axis_name="i")
    x = np.array([[0, 9, 9], [2, 4, 6]], np.float32)[..., None]
    _, state = jax.vmap(functools.partial(call, layer), axis_name="i")(x, np.array(mask)[..., None])
    return f"{state['batch_stats']['mean'][0, 0]:g}"


def masked_batch(linen: Any, nnx: Any) -> str:
    _, state = call(linen.BatchNorm(use_running_average=False), X, np.zeros(X.shape, bool))
    return f"{state['batch_stats']['var'][0]:g}"


def masked_row(linen: Any, nnx: Any) -> str:
    mask = np.arange(8).reshape(8, 1, 1, 1) > 0
    gradient = jax.grad(lambda x: call(linen.LayerNorm(), x, mask)[0][1:].sum())(X)
    return "finite" if np.isfinite(gradient).all() else "nan"


def group_mask(linen: Any, nnx: Any) -> str:
    y, _ = call(linen.GroupNorm(2), X[:, 0, 0], np.ones((8, 1), bool))
    return error(y, X[:, 0, 0].reshape(8, 2, 32))


def group_axes(linen: Any, nnx: Any) -> str:
    layer = nnx.GroupNorm(64, 2, reduction_axes=(-1,), rngs=flax.nnx.Rngs(0))
    return error(layer(X), X.reshape(-1, 2, 32))


def bfloat16(linen: Any, nnx: Any) -> str:
    return error(nnx.LayerNorm(64, dtype=jnp.bfloat16, rngs=flax.nnx.Rngs(0))(X + 100), X + 100)


def one_by_one(linen: Any, nnx: Any) -> str:
    return f"{np.abs(call(linen.InstanceNorm(), X[:, :1, :1])[0]).max():g}"


CASES: dict[str, Callable[[Any, Any], str]] = {
    "`LayerNorm` at mean 100: error": functools.partial(large_mean, mean=100),
    "at mean 1,000": functools.partial(large_mean, mean=1000),
    "at mean 10,000": functools.partial(large_mean, mean=10_000),
    "at mean 10,000 with `use_fast_variance=False`": functools.partial(
        large_mean, mean=10_000, fast=False
    ),
    "`BatchNorm` over valid values [0] and [2, 4, 6] on two devices: mean": functools.partial(
        device_mean, mask=[[1, 0, 0], [1, 1, 1]]
    ),
    "the same with the first device fully masked": functools.partial(
        device_mean, mask=[[0, 0, 0], [1, 1, 1]]
    ),
    "`BatchNorm` after a fully masked batch: running variance": masked_batch,
    "`LayerNorm` with a fully masked example: gradient": masked_row,
    "`GroupNorm` with a mask whose last axis is 1: error": group_mask,
    "`nnx.GroupNorm(reduction_axes=(-1,))`: error": group_axes,
    "`nnx.LayerNorm(dtype=bfloat16)` on float32 at mean 100: error": bfloat16,
    "`InstanceNorm` on 1x1 maps: largest output": one_by_one,
}


def main() -> None:
    print(f"jax {jax.__version__}, flax {flax.__version__}, {jax.default_backend()}\n")
    print("| Case | Flax | normfed |\n|---|--:|--:|")
    for name, case in CASES.items():
        cells = []
        for library in (flax, normfed):
            try:
                cells.append(case(library.linen, library.nnx))
            except (TypeError, ValueError) as raised:
                cells.append(f"`{type(raised).__name__}`")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
