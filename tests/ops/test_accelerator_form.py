"""The form that the norms take on an accelerator, run on the CPU."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normfed import ops
from tests.ops import reference
from tests.ops.reference import NORMS, cheap_jit, close, normal, trees_close

X, COTANGENT = normal(0, 4, 3, 5, 6), normal(1, 4, 3, 5, 6)
SCALE, BIAS = normal(2, 2, 6)
MASK = (np.arange(4) < 3).reshape(4, 1, 1, 1)
CASES = {
    **{name: NORMS[name] for name in ("batch", "group", "layer")},
    "last axis": functools.partial(ops.layer_norm, axes=-1),
}


@contextlib.contextmanager
def as_on_an_accelerator():
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(jax.lax, "platform_dependent", lambda cpu, default: default()),
        # The norms have no products. But `jit` keeps the traces under each precision apart.
        jax.default_matmul_precision("bfloat16"),
    ):
        yield


def with_gradients(op):
    def run(x, scale, bias):
        y, pull_back = jax.vjp(functools.partial(op, mask=MASK), x, scale, bias)
        return y, *pull_back(COTANGENT.astype(y.dtype))

    return run


@pytest.mark.parametrize("name", CASES)
def test_neither_a_large_mean_nor_padding_costs_accuracy(name):
    inputs = [np.where(MASK, X + np.float32(mean), np.nan) for mean in (0, 30, -1e4, 1e6)]
    with as_on_an_accelerator():
        run = jax.jit(with_gradients(CASES[name]))
        assert "is_finite" not in run.lower(X, SCALE, BIAS).as_text()  # It is the CPU's.
        found = [run(x, SCALE, BIAS) for x in inputs]
        constant = run(np.full_like(X, -1000.1), SCALE, 0 * BIAS)[0]
    assert not constant.any()
    with jax.enable_x64():
        exact = cheap_jit(with_gradients(CASES[name]))
        for x, results in zip(inputs, found, strict=True):
            trees_close(results, exact(*map(np.float64, (x, SCALE, BIAS))), atol=2e-5)
    if name in NORMS:
        close(found[-1][0][:3], reference.norm(name, inputs[-1][:3], SCALE) + BIAS)


def test_forward_and_second_derivatives():
    def total(t):
        return ops.layer_norm(jnp.array([[t, 0]]), np.float32([1, 2]), epsilon=0.25).sum()

    # The sum is -t / sqrt(t^2 + 1), whose second derivative is 3 t / (t^2 + 1)^2.5.
    with as_on_an_accelerator():
        for second in jax.jacfwd(jax.jacfwd(total)), jax.jacrev(jax.jacrev(total)):
            close(cheap_jit(second)(0.7), 0.774914, atol=2e-6, rtol=0)
