"""Inputs that break other normalization layers, and others of their kind."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normfed import ops
from tests.ops import reference
from tests.ops.reference import (
    CENTERING,
    NORMS,
    cheap_call,
    cheap_jit,
    close,
    normal,
    quick,
    trees_close,
)

SHAPE = (4, 5, 7, 6)
X, COTANGENT, SCALE = normal(0, *SHAPE), normal(1, *SHAPE), normal(2, 6)


@functools.cache
def with_gradients(name, jit=jax.jit):
    """The output, and the gradients of the input and the scale."""

    @jit
    def run(x, mask, epsilon):
        op = functools.partial(NORMS[name], mask=mask, epsilon=epsilon)
        y, pull_back = jax.vjp(op, x, SCALE)
        return y, *pull_back(COTANGENT[: len(x)].astype(y.dtype))

    return lambda x, mask=None, epsilon=1e-5: run(x, mask, np.float32(epsilon))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_three_values_at_ten_thousand(transform):
    y = transform(ops.layer_norm)(np.float32([[9999, 10000, 10001]]))
    close(y, [[-1.2247, 0, 1.2247]], atol=5e-5)


@pytest.mark.parametrize("name", CENTERING)
def test_no_offset_costs_accuracy_forward_or_backward(name):
    # Around 3 the variance changes from one pass to two.
    for offset in [0, 2.5, 3, 3.5, 30, -1e4, 1e6]:
        x = X + np.float32(offset)
        y, *gradients = with_gradients(name)(x)
        close(y, reference.norm(name, x, SCALE))
        _, *unshifted = with_gradients(name)(x - np.float32(offset))
        trees_close(gradients, unshifted, atol=1e-4)


def test_the_path_for_accelerators_is_as_accurate(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    x = normal(0, 3, 11) + np.float32([[0], [50], [1e6]])  # a shape not compiled elsewhere
    close(jax.jit(ops.layer_norm)(x), reference.norm("layer", x))


def test_a_long_sum_at_a_large_offset():
    x = normal(0, 2**20 + 1, 2) + np.float32(1e4)
    close(jax.jit(NORMS["batch"])(x), reference.norm("batch", x))


@pytest.mark.parametrize("name", ["layer", "instance", "group"])
def test_one_example_does_not_change_another_by_a_bit(name):
    other = np.concatenate([X[:-1], X[-1:] + 1e4])
    run = with_gradients(name)
    np.testing.assert_array_equal(run(other)[0][:-1], run(X)[0][:-1])


def test_nearly_equal_values():
    x = np.float32([[-11, -11.000001, -11.000002]])
    y, pull_back = jax.vjp(ops.layer_norm, x)
    close(y, reference.norm("layer", x), atol=1e-8)
    assert np.isfinite(pull_back(np.float32([[1, 2, 4]]))).all()
    close(ops.moments(x, 1).var, x.astype(np.float64).var(), atol=0)


@pytest.mark.parametrize("name", CENTERING)
def test_a_constant_gives_zeros_with_a_tiny_epsilon(name):
    for value in [0, 0.1, 3, -1000.1]:
        y, *gradients = with_gradients(name)(np.full(SHAPE, value, np.float32), epsilon=1e-12)
        assert not y.any()
        assert all(np.isfinite(gradient).all() for gradient in gradients)


@settings(quick, max_examples=50)
@given(st.floats(-(2.0**40), 2.0**40, width=32, allow_subnormal=False))
def test_any_constant_has_exact_moments_pooled_or_not(value):
    for mean, var in _whole_and_pooled(np.full((7, 333, 3), value, np.float32)):
        # Below 1e-15 squares underflow, and a variance is 0 whatever the mean.
        assert not var.any() and (abs(value) < 1e-15 or (mean == value).all())


@jax.jit
def _whole_and_pooled(x):
    return ops.moments(x, (0, 1))[1:], ops.pool_moments(ops.moments(x, 1))[1:]


def test_float16_neither_overflows_nor_loses_epsilon():
    np.testing.assert_array_equal(ops.layer_norm(np.float16([[300, -300]])), [[1, -1]])
    np.testing.assert_array_equal(ops.layer_norm(np.float16([[7, 7]]), epsilon=1e-12), [[0, 0]])


def test_a_mean_whose_square_overflows():
    close(ops.layer_norm(np.float32([[2.0**70, 2.0**70 + 2.0**50]])), [[-1, 1]])


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_rounds_only_the_output(name, dtype):
    x = (100 * X + 1000).astype(dtype)
    y = cheap_jit(NORMS[name])(x, SCALE)
    assert y.dtype == dtype
    close(np.float32(y), reference.norm(name, x, SCALE), rtol=float(jnp.finfo(dtype).eps))


def test_integers_are_promoted_and_float64_is_kept():
    y = ops.layer_norm(np.uint8([[0, 255]]))
    assert y.dtype == jnp.float32
    close(y, [[-1, 1]])
    with jax.enable_x64():
        x = X.astype(np.float64) + 1e3
        close(jax.jit(ops.layer_norm)(x), reference.norm("layer", x), rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", NORMS)
def test_padding_changes_nothing_whatever_it_holds(name):
    mask = (np.arange(4) < 3).reshape(4, 1, 1, 1)
    run = functools.partial(with_gradients(name, cheap_jit), epsilon=0)
    expected = run(X[:3])
    for hidden in [0, np.nan, -np.inf, 3e38]:
        y, dx, dscale = run(np.where(mask, X, np.float32(hidden)), mask)
        trees_close((y[:3], dx[:3], dscale), expected)
        assert np.isfinite(y).all() and not dx[3].any()
    y, dx, dscale = run(X * np.nan, np.zeros_like(mask))
    assert np.isfinite(y).all() and not dx.any() and not dscale.any()


@pytest.mark.parametrize("name", NORMS)
def test_a_mask_of_single_values_hides_nans_from_the_gradient(name):
    mask = normal(3, *SHAPE) > 0
    run = with_gradients(name, cheap_jit)
    trees_close(run(np.where(mask, X, np.nan), mask), run(X, mask))


@pytest.mark.parametrize("shape", [(), (6,), (7, 1), (1, 5, 1, 6), (4, 5, 7, 1)])
def test_group_norm_takes_any_mask_that_broadcasts(shape):
    mask = normal(0, *shape) > -0.2
    y = cheap_jit(NORMS["group"])(X, mask=mask.astype(np.float32))
    close(np.asarray(y) * mask, reference.norm("group", X, mask=mask))


def test_given_statistics_hide_masked_nans_too():
    def loss(statistics, scale):
        x, mask = np.float32([[3], [np.nan]]), [[True], [False]]
        return ops.batch_norm(x, scale, statistics=statistics, mask=mask, epsilon=0)[0].sum()

    statistics, scale = cheap_call(jax.grad(loss, (0, 1)), ops.Moments(1.0, 1.0, 4.0), 1.0)
    close((statistics.mean, statistics.var, scale), (-1 / 2, -1 / 8, 1))


@pytest.mark.parametrize("ddof", [0, 1])
def test_batch_norm_of_a_single_value(ddof):
    y, batch = ops.batch_norm(np.float32([[[[2, -3]]]]), ddof=ddof)
    close(y, 0)
    close(batch, [[1, 1], [2, -3], [0, 0]])


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2))
)
def test_second_derivative_in_every_mix_of_modes(outer, inner):
    def total(t):
        return ops.layer_norm(jnp.array([[t, 0]]), np.float32([1, 2]), epsilon=0.25).sum()

    # The sum is -t / sqrt(t^2 + 1), whose second derivative is 3 t / (t^2 + 1)^2.5.
    close(cheap_jit(outer(inner(total)))(0.7), 0.774914, atol=2e-6, rtol=0)
