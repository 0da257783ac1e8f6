import functools

import jax
import numpy as np
import pytest

from normfed import ops
from tests.ops import reference
from tests.ops.reference import cheap_call, cheap_jit, close, normal

KERNEL, GAIN = 0.02 * normal(0, 3, 3, 2, 4) + 1, normal(1, 4)


def test_fedwon_form():
    _, mean, var = reference.moments(KERNEL, (0, 1, 2))
    op = cheap_jit(ops.weight_standardization)
    close(op(KERNEL, GAIN), GAIN * (KERNEL - mean) / np.sqrt(18 * var))
    # Below the floor of 1e-4 the divisor stays 0.01.
    close(op(np.array([[1e-3], [-1e-3]])), [[0.1], [-0.1]])


@pytest.mark.parametrize("ddof", [0, 1])
def test_fedws_form_with_outputs_first(ddof):
    kernel = np.moveaxis(KERNEL - 1, -1, 0) / 100  # too small for FedWon's floor
    settings = {"rho": 0.001, "channel_axis": 0, "ddof": ddof}
    result = np.asarray(cheap_call(ops.weight_standardization, kernel, **settings))
    close(result.mean((1, 2, 3)), 0, atol=1e-9)
    close(result.std((1, 2, 3), ddof=ddof), 0.001, atol=0)


def test_masked_weights_are_not_part_of_the_fan_in():
    result = cheap_call(ops.weight_standardization, [[1], [3], [np.nan]], mask=[[1], [1], [0]])
    close(result, [[-(0.5**0.5)], [0.5**0.5], [0]])


@pytest.mark.parametrize("rho", [None, 0.001])
def test_a_zero_kernel_stays_zero_with_finite_gradients(rho):
    op = functools.partial(ops.weight_standardization, rho=rho)
    y, jacobian = cheap_jit(lambda w: (op(w), jax.jacrev(op)(w)))(np.zeros((3, 2)))
    assert not y.any() and np.isfinite(jacobian).all()


def test_standardize_on_pooled_moments_whatever_the_units():
    clients = (normal(0, 3, 7, 3) + normal(1, 3, 1, 3)) * np.float32([1e-8, 1, 1e8])
    fitted = ops.pool_moments(ops.moments(clients, 1))
    close(ops.standardize(clients, fitted), reference.norm("batch", clients, epsilon=0))


def test_standardize_only_centers_a_constant_feature():
    clients = np.broadcast_to(np.float32([0, 0.1, 1000.1]), (3, 7, 3))
    fitted = ops.pool_moments(ops.moments(clients, 1))
    close(ops.standardize(clients[0] + 2, fitted), 2, atol=1e-4)


def test_standardize_per_pixel_and_with_channels_first():
    images = np.random.default_rng(0).integers(0, 256, (9, 2, 3, 3), np.uint8)
    for axes, channel_axis in [(0, None), ((0, 2, 3), 1)]:
        fitted = cheap_jit(ops.moments, static_argnums=1)(images, axes)
        y = cheap_jit(functools.partial(ops.standardize, channel_axis=channel_axis))(images, fitted)
        _, mean, var = reference.moments(images, axes)
        close(y, (images - mean) / np.sqrt(var))
