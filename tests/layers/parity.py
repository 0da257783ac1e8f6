"""The grid of arguments on which both sets of layers are held against Flax's."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.ops.reference import close, normal

X = 2 * normal(0, 4, 3, 5, 6) + 1
MASK = normal(1, *X.shape) > -1
BF16 = jnp.bfloat16

# The layer, its arguments, and the call's `x` and `mask` where they are not X and None.
GRID = [
    ("BatchNorm", {"use_running_average": False}, {}),
    ("BatchNorm", {"use_running_average": True, "epsilon": 0.1}, {}),
    ("BatchNorm", {"use_running_average": False, "axis": 1, "momentum": 0.5}, {"mask": MASK}),
    ("BatchNorm", {"use_running_average": False, "use_scale": False}, {"x": X[0, 0]}),
    ("BatchNorm", {"use_running_average": False, "dtype": BF16}, {"x": X.astype(BF16)}),
    ("BatchNorm", {"use_running_average": True, "param_dtype": BF16}, {"x": X.astype(BF16)}),
    ("LayerNorm", {}, {}),
    ("LayerNorm", {"reduction_axes": (1, 2, 3), "use_bias": False}, {"mask": MASK[:1]}),
    ("LayerNorm", {"reduction_axes": 1, "feature_axes": 1, "use_fast_variance": False}, {}),
    ("LayerNorm", {"reduction_axes": (2, 3), "feature_axes": (2, 3)}, {}),
    ("LayerNorm", {"use_scale": False, "use_bias": False}, {"x": X[0, 0, 0].astype(np.float16)}),
    ("LayerNorm", {"epsilon": 0.1}, {"x": X.astype(BF16)}),
    ("RMSNorm", {}, {"x": X[0]}),
    ("RMSNorm", {"reduction_axes": (1, 2), "feature_axes": 1, "epsilon": 0.1}, {"mask": MASK}),
    ("RMSNorm", {"use_scale": False}, {"x": X + 1j * X[::-1]}),
    ("InstanceNorm", {}, {"mask": MASK}),
    ("InstanceNorm", {"feature_axes": (1, 3), "use_bias": False, "epsilon": 0.1}, {}),
    ("InstanceNorm", {}, {"x": X + 1j * X[::-1]}),
    ("GroupNorm", {"num_groups": 2}, {"mask": MASK}),
    ("GroupNorm", {"num_groups": None, "group_size": 3, "epsilon": 0.1}, {"x": X[0, 0]}),
    ("GroupNorm", {"num_groups": 3, "param_dtype": BF16}, {"x": X.astype(BF16)}),
]


def case_id(case):
    name, arguments, call = case
    return "-".join([name, *(key for key in arguments if key != "use_running_average"), *call])


def uneven(seed):
    """An initializer that draws in NumPy, because JAX's generator is slow to compile."""
    return lambda key, shape, dtype: jnp.asarray(normal(seed, *shape), dtype)


def with_random_parameters(name, arguments):
    """Ones and zeros would hide a scale or a bias on the wrong axis."""
    bias = {} if name == "RMSNorm" else {"bias_init": uneven(3)}
    return {"scale_init": uneven(4), **bias, **arguments}


def loss(y, mask):
    """A loss that weighs every valid output differently."""
    weighted = normal(2, *y.shape) * y
    return jnp.sin(weighted.real + weighted.imag).sum(where=mask)


def assert_same(actual, expected, x):
    """The same tree and dtypes, and the same values to the precision of the input."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    tolerance = 3e-5 if x.dtype.itemsize >= 4 else 2 * float(jnp.finfo(x.dtype).eps)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = np.asarray(a, complex), np.asarray(b, complex)
        close(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max()))
