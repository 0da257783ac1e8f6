import doctest
import functools

import jax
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

X, SCALE, BIAS = normal(0, 3, 2, 5, 4), normal(1, 4), normal(2, 4)
COTANGENT = normal(3, *X.shape)
RUNNING = ops.Moments(np.ones(4), np.float32([0, 0.5, -9, 9]), np.float32([1, 2, 0.01, 100]))


@pytest.mark.parametrize("name", NORMS)
@settings(quick, max_examples=3)
@given(data=st.data())
def test_norms_match_numpy_at_any_rank_layout_and_mask(name, data):
    rank = data.draw(st.sampled_from([4, 3, 5] if name == "instance" else [4, 2, 3, 5]))
    shape = [*data.draw(st.lists(st.integers(2, 4), min_size=rank - 1, max_size=rank - 1)), 4]
    mask = normal(0, *(data.draw(st.sampled_from([size, 1])) for size in shape)) > -0.8
    x = normal(1, *shape) + data.draw(st.sampled_from([0, 2, -1e4]))
    axis = data.draw(st.sampled_from([-1, 1]))
    options = {} if name == "rms" else {"ddof": data.draw(st.integers(0, 1))}

    op = functools.partial(NORMS[name], channel_axis=axis, **options)
    y = cheap_jit(op)(np.moveaxis(x, -1, axis), SCALE, mask=np.moveaxis(mask, -1, axis))
    close(mask * np.moveaxis(y, axis, -1), reference.norm(name, x, SCALE, mask=mask, **options))


@pytest.mark.parametrize("name", CENTERING)
def test_channels_first_with_ddof_and_bias(name):
    op = cheap_jit(functools.partial(NORMS[name], channel_axis=1, ddof=1, epsilon=0.1))
    y = np.moveaxis(op(np.moveaxis(X, -1, 1), SCALE, BIAS), 1, -1)
    close(y, reference.norm(name, X, SCALE, ddof=1, epsilon=0.1) + BIAS)


@pytest.mark.parametrize("name", NORMS)
def test_scale_invariance_and_orthogonality(name):
    """Norm(a W h) = Norm(W h); the gradient shrinks by 1 / a and is orthogonal to W."""

    @cheap_jit
    @jax.value_and_grad
    def loss(weights):
        return (NORMS[name](X @ weights, SCALE, epsilon=0) * COTANGENT).sum()

    @settings(quick, max_examples=25)
    @given(st.integers(0, 999), st.floats(1e-3, 1e3))
    def check(seed, a):
        weights = normal(seed, 4, 4)
        (value, gradient), (scaled_value, scaled_gradient) = loss(weights), loss(a * weights)
        size = np.linalg.norm(gradient)
        close(scaled_value, value, atol=1e-4)
        close(a * scaled_gradient / size, gradient / size)
        close(np.vdot(gradient, weights) / size / np.linalg.norm(weights), 0)

    check()


@settings(quick, max_examples=25)
@given(st.integers(0, 999), st.floats(-1e3, 1e3))
def test_group_norm_spans_layer_and_instance_norm(seed, offset):
    x = normal(seed, *X.shape) + np.float32(offset)
    close(*_extreme_groups_and_their_twins(x, SCALE, BIAS))


@cheap_jit
def _extreme_groups_and_their_twins(*args):
    groups = [ops.group_norm(*args, num_groups=num_groups) for num_groups in (1, 4)]
    return groups, [ops.layer_norm(*args), ops.instance_norm(*args)]


def test_layer_norm_of_a_sequence_keeps_steps_apart():
    x = X[0]
    expected = reference.norm("layer", x.reshape(-1, 4), SCALE).reshape(x.shape) + BIAS
    close(cheap_jit(functools.partial(ops.layer_norm, axes=-1))(x, SCALE, BIAS), expected)


def test_batch_norm_returns_biased_moments_that_reproduce_it():
    y, batch = cheap_call(ops.batch_norm, X, SCALE, BIAS, ddof=1)
    close(batch, ([30] * 4, X.mean((0, 1, 2)), X.var((0, 1, 2))))
    again = cheap_call(ops.batch_norm, X, SCALE, BIAS, statistics=batch, ddof=1)
    trees_close(again, (y, batch))


def test_gradients_pass_through_given_statistics():
    def loss(x, two_steps):
        statistics = ops.moments(x, (0, 1, 2)) if two_steps else None
        return (ops.batch_norm(x, SCALE, statistics=statistics)[0] * COTANGENT).sum()

    gradient = cheap_jit(jax.grad(loss), static_argnums=1)
    close(gradient(X, True), gradient(X, False))


@pytest.mark.parametrize(("r_max", "d_max"), [(1.0, 0.0), (3.0, 5.0), (1e9, 1e9)])
def test_batch_renorm_follows_its_formula(r_max, d_max):
    _, mean, var = reference.moments(X, (0, 1, 2))
    std, running_std = np.sqrt(var + 1e-5), np.sqrt(RUNNING.var + 1e-5)
    r = np.clip(std / running_std, 1 / r_max, r_max)
    d = np.clip((mean - RUNNING.mean) / running_std, -d_max, d_max)

    y, gradient, plain_gradient = _renorm_beside_batch_norm(X, r_max, d_max, SCALE * r.ravel())
    close(y, SCALE * (r * (X - mean) / std + d) + BIAS)
    # No gradient passes through r and d, so it is batch norm's with the scale times r.
    close(gradient, plain_gradient)


@cheap_jit
def _renorm_beside_batch_norm(x, r_max, d_max, plain_scale):
    limits = {"r_max": r_max, "d_max": d_max}
    y, pull_back = jax.vjp(
        lambda x: ops.batch_renorm(x, SCALE, BIAS, running=RUNNING, **limits)[0], x
    )
    _, plain = jax.vjp(lambda x: ops.batch_norm(x, plain_scale)[0], x)
    return y, pull_back(COTANGENT), plain(COTANGENT)


def test_feature_norm_gives_length_sqrt_d():
    close(cheap_call(ops.feature_norm, [[3, 4], [0, 0]]), [[0.6 * 2**0.5, 0.8 * 2**0.5], [0, 0]])
    y = cheap_call(ops.feature_norm, np.moveaxis(X, -1, 1), channel_axis=1)
    close(np.moveaxis(y, 1, -1), reference.norm("feature", X))


@pytest.mark.parametrize("module", [ops, ops.statistics, ops.inputs])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
