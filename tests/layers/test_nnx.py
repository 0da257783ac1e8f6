import math

import jax
import numpy as np
import pytest
from flax import nnx as flax_nnx
from flax import serialization

from normfed import linen, nnx
from tests.layers import parity
from tests.layers.parity import BF16, MASK, X
from tests.ops import reference
from tests.ops.reference import cheap_call, cheap_jit, cheap_pmap, close, normal, trees_close

FIVE = {
    "BatchNorm": {},
    "LayerNorm": {},
    "RMSNorm": {},
    "InstanceNorm": {},
    "GroupNorm": {"num_groups": 2},
}


def rngs():
    return flax_nnx.Rngs(jax.random.key(0, impl="rbg"))  # compiles much faster than the default


def values(layer, kind=...):
    return flax_nnx.to_pure_dict(flax_nnx.state(layer, kind))


def fresh(layer, x, mask=None, **arguments):
    """The output of a new layer."""
    return cheap_jit(lambda x: layer(x.shape[-1], rngs=rngs(), **arguments)(x, mask=mask))(x)


@pytest.mark.parametrize("case", parity.GRID, ids=parity.case_id)
def test_variables_outputs_gradients_and_statistics_are_flaxs(case):
    name, arguments, call = case
    x, mask = call.get("x", X), call.get("mask")
    feature_axes = np.ravel(arguments.get("feature_axes", arguments.get("axis", -1)))
    features = math.prod(x.shape[axis] for axis in feature_axes)
    arguments = parity.with_random_parameters(name, arguments)

    def loss(layer, x):
        y = layer(x, mask=mask)
        return parity.loss(y, mask), y if mask is None else y * mask

    def run(library, x):
        layer = getattr(library, name)(features, **arguments, rngs=rngs())
        initial = values(layer)
        flax_nnx.update(layer, jax.tree.map(lambda a: a + 0.5, values(layer, flax_nnx.BatchStat)))
        (gradients, dx), y = flax_nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
        return initial, y, flax_nnx.to_pure_dict(gradients), dx, values(layer)

    parity.assert_same(*cheap_jit(lambda x: (run(nnx, x), run(flax_nnx, x)))(x), x)


@pytest.mark.parametrize("name", FIVE)
def test_axis_name_and_index_groups_are_flaxs(name):
    def run(library, x):
        devices = {"axis_name": "i", "axis_index_groups": [[0, 3], [1, 2]]}
        layer = getattr(library, name)(6, **FIVE[name], **devices, rngs=rngs())
        return layer(x), values(layer)

    parity.assert_same(*cheap_pmap(lambda x: (run(nnx, x), run(flax_nnx, x)), "i")(X), X)


def test_saved_variables_load_in_the_other_library():
    def model(library):
        layers = [getattr(library, name)(6, **FIVE[name], rngs=rngs()) for name in FIVE]
        return flax_nnx.Sequential(*layers)

    def transfer(source, target):
        saved = serialization.to_bytes(values(source))
        flax_nnx.update(target, serialization.from_bytes(values(target), saved))

    def call(model):
        graph, state = flax_nnx.split(model)
        return cheap_jit(lambda state: flax_nnx.merge(graph, state, copy=True)(X))(state)

    flaxs, ours, back = model(flax_nnx), model(nnx), model(flax_nnx)
    flax_nnx.update(flaxs, jax.tree.map(lambda a: 1 + normal(0, *a.shape) ** 2, values(flaxs)))
    transfer(flaxs, ours)
    transfer(ours, back)
    trees_close(values(back), values(flaxs), rtol=0, atol=0)
    parity.assert_same(call(ours), call(flaxs), X)


@pytest.mark.parametrize("name", ["BatchNorm", "BatchRenorm"])
def test_train_and_eval(name):
    layer = getattr(nnx, name)(1, momentum=0.5, epsilon=0, rngs=rngs())
    model, x = flax_nnx.Sequential(layer), np.float32([[1], [7]])

    @cheap_jit
    def run(graph, state):
        model = flax_nnx.merge(graph, state, copy=True)
        return model(x), flax_nnx.state(model)

    def call(model):
        y, state = run(*flax_nnx.split(model))
        flax_nnx.update(model, state)
        return y

    model.eval()
    close(call(model), x)
    model.train()
    close(call(model), [[-1], [1]])
    model.eval()
    close(call(model), (x - 2) / 5**0.5)  # halfway from (0, 1) to (4, 9)
    close(layer(x, use_running_average=False).mean(), 0, atol=0.01)


def test_batch_renorm_ramps_and_skips_a_masked_batch():
    layer = nnx.BatchRenorm(1, momentum=1, ramp_steps=2, rngs=rngs())
    call = flax_nnx.jit(lambda layer, mask: layer(np.float32([[10], [30]]), mask=mask))
    for r, d in [(1, 0), (2, 2.5), (3, 5), (3, 5)]:
        call(layer, False)
        close(call(layer, True), [[d - r], [d + r]])
    trees_close(values(layer, flax_nnx.BatchStat), {"mean": 0, "var": 1, "steps": 4})


def test_group_norm_over_the_channels_alone():
    y = fresh(nnx.GroupNorm, X, num_groups=2, reduction_axes=(-1,), epsilon=1e-5)
    close(y, reference.norm("group", X.reshape(-1, 6)).reshape(X.shape))


def test_group_norm_takes_a_mask_whose_last_axis_is_one():
    mask = MASK[..., :1]
    y = fresh(nnx.GroupNorm, X, mask, num_groups=2, epsilon=1e-5)
    close(y * mask, reference.norm("group", X, mask=mask))


@pytest.mark.parametrize(
    ("name", "norm"), [("BatchNorm", "batch"), ("InstanceNorm", "instance"), ("GroupNorm", "group")]
)
def test_bfloat16_rounds_the_output_and_not_the_input(name, norm):
    y = fresh(getattr(nnx, name), X + 100, dtype=BF16, epsilon=1e-5, **FIVE[name])
    assert y.dtype == BF16
    close(np.float32(y), reference.norm(norm, X + 100), rtol=2**-8)


def test_promote_dtype_and_metadata_are_used():
    def doubling(arrays, dtype):
        return tuple(2 * a for a in arrays)

    layer = nnx.RMSNorm(2, promote_dtype=doubling, scale_metadata={"role": "gain"}, rngs=rngs())
    assert layer.scale.get_metadata("role") == "gain"
    close(layer(np.float32([3, -3])), [2, -2])


def test_feature_norm():
    close(cheap_call(nnx.FeatureNorm(), X), reference.norm("feature", X, epsilon=1e-6))


@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.parametrize(
    ("ours", "twin", "sizes"),
    [
        (nnx.StandardizedLinear, linen.StandardizedDense, (4,)),
        (nnx.StandardizedConv, linen.StandardizedConv, (4, (2, 2))),
    ],
)
def test_standardized_layers_match_linens_and_keep_the_raw_kernel(ours, twin, sizes, rho):
    @cheap_jit
    def run(x):
        layer = ours(6, *sizes, rho=rho, kernel_init=parity.uneven(0), rngs=rngs())
        params = values(layer)
        gradients = flax_nnx.grad(lambda layer: parity.loss(layer(x), None))(layer)
        expected = jax.grad(
            lambda params: parity.loss(twin(*sizes, rho=rho).apply({"params": params}, x), None)
        )(params)
        return (flax_nnx.to_pure_dict(gradients), values(layer)), (expected, params)

    parity.assert_same(*run(X), X)


def test_errors():
    with pytest.raises(ValueError, match=r"num_features=4 .* \(4, 3, 5, 6\).* 6 features"):
        nnx.LayerNorm(4, rngs=rngs())(X)
    with pytest.raises(ValueError, match=r"use_running_average=None .* model.eval"):
        nnx.BatchNorm(6, use_running_average=None, rngs=rngs())(X)
    with pytest.raises(ValueError, match="single element"):
        nnx.InstanceNorm(6, rngs=rngs())(X[:, :1, :1])
    with pytest.raises(ValueError, match=r"groups \(5\) .* channels \(6\)"):
        nnx.GroupNorm(6, 5, rngs=rngs())
