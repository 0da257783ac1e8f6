import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normfed import convolution
from normfed.convolution import dense, forms
from tests.ops.reference import cheap_jit

RNG = np.random.default_rng(0)


def assert_same_with_gradients(fast, stock, *inputs, jit=cheap_jit):
    def outputs(function, inputs):
        y, backward = jax.vjp(function, *inputs)
        return y, backward(jnp.cos(jnp.arange(y.size, dtype=float)).reshape(y.shape))

    actual, expected = jit(lambda inputs: (outputs(fast, inputs), outputs(stock, inputs)))(inputs)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


@pytest.mark.parametrize(
    ("form", "shape", "filters", "size", "options"),
    [
        ("by_patches", (32, 32, 3), 6, (5, 5), {"padding": "VALID"}),
        ("by_patches", (14, 14, 6), 16, (5, 5), {"padding": "VALID"}),
        ("by_patches", (13, 11, 2), 1, (3, 2), {}),
        ("by_patches", (17, 24, 3), 4, (7, 4), {"strides": (2, 3)}),
        ("by_patches", (8, 8, 32), 64, (3, 3), {"strides": 2, "padding": 1}),
        ("by_patches", (6, 6, 2), 3, (3, 3), {"padding": "CIRCULAR"}),
        ("by_patches", (5, 5, 2), 3, (3, 3), {"input_dilation": 2, "padding": ((2, 0), (-1, 1))}),
        ("by_forward_convolutions", (9, 12, 16), 5, (3, 2), {}),
        ("by_forward_convolutions", (8, 8, 16), 5, (3, 3), {"padding": ((4, 0), (-1, 1))}),
        ("by_forward_convolutions", (96, 96, 16), 2, (3, 3), {}),  # One image at a time.
        ("by_taps", (1, 1, 128), 8, (3, 3), {}),
        ("by_taps", (2, 2, 128), 8, (3, 3), {}),
        ("by_taps", (4, 3, 128), 8, (3, 3), {"strides": 2, "padding": 1}),
        ("by_taps", (7, 7, 3), 8, (1, 1), {"strides": 2}),
        ("by_taps", (9, 9, 3), 4, (3, 3), {"kernel_dilation": (2, 3)}),
        ("by_taps", (6, 6, 4), 6, (3, 3), {"feature_group_count": 2}),
        ("by_taps", (6, 6, 4), 8, (3, 3), {"feature_group_count": 4}),
        ("by_taps", (11, 3), 4, (4,), {"padding": "CAUSAL"}),
        ("by_taps", (4, 5, 3, 2), 4, (2, 2, 2), {"strides": (1, 2, 1)}),
    ],
)
def test_equals_the_stock_convolution(form, shape, filters, size, options, monkeypatch):
    calls, original = [], getattr(forms, form)
    monkeypatch.setattr(forms, form, lambda *args: calls.append(form) or original(*args))
    x = RNG.normal(size=(3, *shape)).astype("f4")
    stock = nn.Conv(filters, size, **options)
    fast = stock.clone(conv_general_dilated=convolution.conv_general_dilated)
    shapes = jax.eval_shape(lambda: stock.init(jax.random.key(0, impl="rbg"), x))
    variables = jax.tree.map(lambda leaf: RNG.normal(size=leaf.shape).astype("f4"), shapes)
    assert_same_with_gradients(fast.apply, stock.apply, variables, x)
    assert calls


@pytest.mark.parametrize("shape", [(8, 8, 2), (8, 8, 16), (2, 2, 128)])
def test_every_form_works_under_vmap(shape):
    x, kernel = (RNG.normal(size=s).astype("f4") for s in [(2, 3, *shape), (2, 3, 3, shape[2], 4)])

    def mapped(function):
        dimensions = "NHWC", "HWIO", "NHWC"
        return jax.vmap(lambda x, k: function(x, k, (1, 1), "SAME", dimension_numbers=dimensions))

    functions = convolution.conv_general_dilated, jax.lax.conv_general_dilated
    # Here each form is also compiled once with all optimizations, as it is in a job.
    assert_same_with_gradients(*map(mapped, functions), x, kernel, jit=jax.jit)


@pytest.mark.parametrize("shape", [(2, 8, 6, 3), (2, 5, 7, 1)])
def test_max_pool_equals_the_stock_one_with_ties(shape):
    x = RNG.integers(-2, 2, shape).astype("f4")
    assert_same_with_gradients(
        convolution.max_pool_2x2, lambda x: nn.max_pool(x, (2, 2), (2, 2)), x
    )


@pytest.mark.parametrize("shape", [(3, 50, 6), (5, 6)], ids=["many rows", "few rows"])
def test_a_dense_layer_equals_the_stock_one_in_both_modes(shape):
    x, kernel = (RNG.normal(size=s).astype("f4") for s in [shape, (6, 4)])
    variables = {"params": {"kernel": kernel}}
    fast, stock = (nn.Dense(4, False, dot_general=f).apply for f in (dense.dot_general, None))
    assert_same_with_gradients(fast, stock, variables, x)
    _, found = jax.jvp(fast, (variables, x), (variables, x))
    np.testing.assert_allclose(found, 2 * x @ kernel, atol=1e-5)
