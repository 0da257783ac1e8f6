"""The ops under JAX's transformations, across devices, and lowered for accelerators."""

import functools
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from normfed import ops
from tests.ops import reference
from tests.ops.reference import NORMS, cheap_jit, cheap_pmap, close, normal, trees_close

X, COTANGENT, SCALE = normal(0, 4, 3, 5, 4), normal(1, 4, 3, 5, 4), normal(2, 4)
# Three, one, no and two valid examples on the four devices.
MASK = (np.arange(3) < np.array([[3], [1], [0], [2]]))[..., None, None]
FITTED = ops.Moments(np.ones(4), SCALE, SCALE**2)

EVERY_OP = {
    **NORMS,
    "feature": ops.feature_norm,
    "renorm": lambda x, **k: ops.batch_renorm(x, running=FITTED, **k)[0],
    "inference": lambda x, **k: ops.batch_norm(x, statistics=FITTED, **k)[0],
    "weights": ops.weight_standardization,
    "standardize": functools.partial(ops.standardize, statistics=FITTED),
    "pool": lambda x, **k: ops.pool_moments(ops.moments(x, 1, **k)).var.astype(x.dtype),
}


def shard_map(f, axis_name):
    spec = PartitionSpec(axis_name)

    def on_one_shard(*args):
        return jax.tree.map(lambda a: a[None], f(*(a[0] for a in args)))

    mesh = Mesh(np.array(jax.devices()[:4]), (axis_name,))
    return cheap_jit(jax.shard_map(on_one_shard, mesh=mesh, in_specs=spec, out_specs=spec))


def vmap(f, axis_name):
    return cheap_jit(jax.vmap(f, axis_name=axis_name))


def scan(f, axis_name):
    return cheap_jit(lambda *args: jax.lax.map(lambda a: f(*a), args))


@jax.jit  # so that all the transformations share one trace of it
@jax.value_and_grad
def through_the_ops(x, mask):
    # Batch, layer and instance norm differ from these only in their axes.
    names = ["group", "rms", "renorm", "weights", "standardize", "pool"]
    return sum(jnp.sin(EVERY_OP[name](x, mask=mask)).mean() for name in names)


@pytest.fixture(scope="module")
def one_by_one():
    x = X + np.float32([0, 0, 0, 10])[:, None, None, None]  # only one slice needs two passes
    results = map(cheap_jit(through_the_ops), x, MASK)
    return x, jax.tree.map(lambda *slices: np.stack(slices), *results)


@pytest.mark.parametrize("transform", [vmap, scan, cheap_pmap, shard_map])
def test_the_ops_map_forward_and_backward(transform, one_by_one):
    x, expected = one_by_one
    trees_close(transform(through_the_ops, "i")(x, MASK), expected)


@pytest.mark.parametrize("transform", [vmap, cheap_pmap, shard_map])
def test_devices_weigh_as_much_as_they_have_values(transform):
    x = np.float32([[0, 9, 9], [2, 4, 6], [np.nan] * 3, [np.inf] * 3])
    mask = np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0], [0, 0, 0]])
    run = transform(lambda x, mask: ops.moments(x, 0, mask=mask, axis_name="i"), "i")
    close(run(x, mask), [[4] * 4, [3] * 4, [5] * 4])
    close(run(x, 0 * mask), 0)


@pytest.mark.parametrize(
    ("transform", "axis_name", "masked"),
    [
        (cheap_pmap, "i", True),
        (shard_map, "i", True),
        (shard_map, "i", False),
        (None, ["i", "j"], True),
    ],
)
def test_batch_norm_across_devices_is_batch_norm_of_the_union(transform, axis_name, masked):
    def run(x, mask, cotangent, axis_name=axis_name):
        op = functools.partial(ops.batch_norm, mask=mask if masked else None, axis_name=axis_name)
        y, pull_back, _ = jax.vjp(lambda x: op(x, SCALE), x, has_aux=True)
        return y, pull_back(cotangent)[0]

    args = (X + np.float32(1e4), MASK, COTANGENT)
    if transform is None:
        joint = cheap_pmap(jax.vmap(run, axis_name="j"), "i")
        y, dx = joint(*(a.reshape(2, 2, *a.shape[1:]) for a in args))
    else:
        y, dx = transform(run, "i")(*args)
    mask = MASK if masked else True
    close(np.reshape(np.asarray(y), X.shape), reference.norm("batch", args[0], SCALE, mask=mask))
    expected = cheap_jit(functools.partial(run, axis_name=None))(*args)[1]
    close(np.reshape(np.asarray(dx), X.shape), expected)


@pytest.mark.parametrize("name", [name for name in EVERY_OP if name != "renorm"])
def test_derivatives_match_finite_differences_to_second_order(name):
    # Batch renormalization is left out: its gradient is by design not its derivative.
    with jax.enable_x64():
        x, direction, step = X.astype(np.float64), COTANGENT.astype(np.float64), 1e-6

        def loss(x):
            return jnp.sin(EVERY_OP[name](x, mask=MASK)).sum()

        run = cheap_jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (direction,)))
        (_, gradient), (slope, curvature) = run(x)
        above, below = run(x + step * direction)[0], run(x - step * direction)[0]
        differences = jax.tree.map(lambda a, b: (np.array(a) - b) / (2 * step), above, below)
        trees_close((slope, curvature), differences)
        close(np.vdot(gradient, direction), slope)


@pytest.mark.parametrize("name", EVERY_OP)
def test_every_op_lowers_for_accelerators_in_bfloat16(name):
    def run(x):
        y, pull_back = jax.vjp(functools.partial(EVERY_OP[name], mask=MASK), x)
        return y, pull_back(y)

    argument = jax.ShapeDtypeStruct(X.shape, jnp.bfloat16)
    exported = jax.export.export(jax.jit(run), platforms=["tpu", "cuda"])(argument)
    assert [out.dtype for out in exported.out_avals] == [jnp.bfloat16] * 2
    text = exported.mlir_module()
    sums = [line for line in text.splitlines() if "stablehlo.reduce" in line]
    assert not any("bf16" in line for line in sums)
    assert "is_finite" not in text  # the CPU's test for whether one pass is enough


def test_export_with_symbolic_sizes():
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, w, 4"), jnp.float32)
    exported = jax.export.export(jax.jit(NORMS["group"]))(argument)
    close(cheap_jit(exported.call)(X), reference.norm("group", X))


@pytest.mark.slow
def test_importing_is_light_and_starts_no_backend():
    code = """
import sys, jax, normfed.ops
assert "flax" not in sys.modules
import normfed.linen, normfed.nnx
heavy = {"tensorflow", "tensorflow_datasets", "matplotlib", "orbax", "pandas", "sklearn"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
"""
    root = pathlib.Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root)
