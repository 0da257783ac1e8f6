"""Dynamic tanh and filter response norm, as ops and as layers, against float64 NumPy."""

import jax
import numpy as np
import pytest
from flax import nnx

from normfed import linen, ops
from normfed import nnx as normfed_nnx
from tests.ops.reference import cheap_jit, normal

X = normal(0, 3, 2, 5, 4)
SCALE, BIAS, THRESHOLD = (normal(seed, 4) for seed in (1, 2, 3))
MASK = normal(4, 3, 2, 5, 1) > -0.5


def dynamic_tanh(x, mask=True):
    return np.where(mask, SCALE * np.tanh(0.7 * x.astype(float)) + BIAS, 0)


def filter_response(x, mask=True):
    square = np.mean(x.astype(float) ** 2, (1, 2), keepdims=True, where=mask)
    return np.where(mask, np.maximum(SCALE * x / np.sqrt(square + 1e-6) + BIAS, THRESHOLD), 0)


CASES = {
    "DynamicTanh": (ops.dynamic_tanh, dynamic_tanh, {"alpha": np.float32(0.7)}),
    "FilterResponseNorm": (ops.filter_response_norm, filter_response, {"threshold": THRESHOLD}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_op_and_its_gradient_ignore_what_is_masked(name):
    op, reference, own = CASES[name]

    def channels_first(x):
        mask = np.moveaxis(MASK, -1, 1)
        y = op(x.transpose(0, 3, 1, 2), SCALE, BIAS, mask=mask, channel_axis=1, **own)
        return y.transpose(0, 2, 3, 1)

    def with_gradient(x):
        y, backward = jax.vjp(channels_first, x)
        return y, backward(X)[0]

    y, gradient = cheap_jit(with_gradient)(np.where(MASK, X, np.nan))
    np.testing.assert_allclose(y, reference(X, MASK), atol=1e-5)
    step = 1e-6 * normal(5, *X.shape).astype(float)
    change = (reference(X + step, MASK) - reference(X - step, MASK)) / 2
    assert np.sum(gradient * step) == pytest.approx(np.sum(change * X), rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_the_layers_start_neutral_and_apply_their_parameters(name):
    _, reference, own = CASES[name]
    params = {"scale": SCALE, "bias": BIAS, **own}
    in_linen, in_nnx = getattr(linen, name)(), getattr(normfed_nnx, name)(4, rngs=nnx.Rngs(0))
    initial = {"scale": 1, "bias": 0, "alpha": 0.5, "threshold": 0}
    starts = in_linen.init(jax.random.key(0), X)["params"], nnx.to_pure_dict(nnx.state(in_nnx))
    for start in starts:
        assert {k: set(np.ravel(v)) for k, v in start.items()} == {k: {initial[k]} for k in params}
    nnx.update(in_nnx, params)
    for y in in_linen.apply({"params": params}, X), in_nnx(X):
        np.testing.assert_allclose(y, reference(X), atol=1e-5)
