import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from normfed import linen
from tests.layers import parity
from tests.layers.parity import BF16, MASK, X
from tests.ops import reference
from tests.ops.reference import cheap_call, cheap_jit, cheap_pmap, close, normal, trees_close

KEY = jax.random.key(0, impl="rbg")  # compiles much faster than the default generator
ONLY_LINEN = [
    ("BatchNorm", {"use_running_average": False, "axis": (1, 3)}, {}),
    ("GroupNorm", {"num_groups": 2, "reduction_axes": (2, 3)}, {}),
    ("GroupNorm", {"num_groups": 2, "reduction_axes": (0, 1, 2, -1)}, {}),
]
FIVE = {
    "BatchNorm": {"use_running_average": False},
    "LayerNorm": {},
    "RMSNorm": {},
    "InstanceNorm": {},
    "GroupNorm": {"num_groups": 2},
}


def train(layer, variables, x, **call):
    return cheap_jit(functools.partial(layer.apply, mutable=["batch_stats"]))(variables, x, **call)


def fresh(layer, x, **call):
    """The output and the state after one call."""
    return cheap_jit(functools.partial(init_and_call, layer))(x, **call)


def init_and_call(layer, x, mask=None):
    return layer.apply(layer.init(KEY, x), x, mask=mask, mutable=["batch_stats"])


@pytest.mark.parametrize("case", parity.GRID + ONLY_LINEN, ids=parity.case_id)
def test_variables_outputs_gradients_and_statistics_are_flaxs(case):
    name, arguments, call = case
    x, mask = call.get("x", X), call.get("mask")

    def run(library, x):
        layer = getattr(library, name)(**parity.with_random_parameters(name, arguments))
        initial = layer.init(KEY, x)
        state = jax.tree.map(lambda a: a + 0.5, initial.get("batch_stats", {}))

        def loss(params, x):
            variables = {"params": params, "batch_stats": state}
            y, updated = layer.apply(variables, x, mask=mask, mutable=["batch_stats"])
            return parity.loss(y, mask), (y if mask is None else y * mask, updated)

        return initial, jax.grad(loss, (0, 1), has_aux=True)(initial.get("params", {}), x)

    parity.assert_same(*cheap_jit(lambda x: (run(linen, x), run(nn, x)))(x), x)


@pytest.mark.parametrize("name", FIVE)
def test_axis_name_and_index_groups_are_flaxs(name):
    def run(library, x):
        groups = [[0, 3], [1, 2]]
        layer = getattr(library, name)(**FIVE[name], axis_name="i", axis_index_groups=groups)
        return init_and_call(layer, x)

    parity.assert_same(*cheap_pmap(lambda x: (run(linen, x), run(nn, x)), "i")(X), X)


def test_saved_variables_load_in_the_other_library():
    def model(library):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return sum(getattr(library, name)(**FIVE[name])(x) for name in FIVE)

        return Model()

    def template(library):
        return jax.eval_shape(model(library).init, KEY, X)

    flaxs = jax.tree.map(lambda a: 1 + normal(0, *a.shape) ** 2, template(nn))
    ours = serialization.from_bytes(template(linen), serialization.to_bytes(flaxs))
    back = serialization.from_bytes(template(nn), serialization.to_bytes(ours))
    trees_close(back, flaxs, rtol=0, atol=0)
    parity.assert_same(train(model(linen), ours, X), train(model(nn), back, X), X)


def test_without_forced_float32_only_the_stored_statistics_are_narrow():
    x, arguments = X.astype(BF16), {"use_running_average": False, "param_dtype": BF16}
    narrow = {**arguments, "force_float32_reductions": False}
    flaxs = jax.eval_shape(functools.partial(init_and_call, nn.BatchNorm(**narrow)), x)
    accurate = fresh(nn.BatchNorm(**arguments), x)
    expected = jax.tree.map(lambda a, like: a.astype(like.dtype), accurate, flaxs)
    parity.assert_same(fresh(linen.BatchNorm(**narrow), x), expected, x)


def test_partitioned_parameters_stay_boxed():
    layer = linen.LayerNorm(scale_init=nn.with_partitioning(nn.initializers.ones, ("model",)))
    assert jax.eval_shape(layer.init, KEY, X)["params"]["scale"].names == ("model",)


def test_a_large_offset():
    close(fresh(linen.LayerNorm(), np.float32([9999, 10000, 10001]))[0], [-1.22474, 0, 1.22474])


@pytest.mark.parametrize("layer", [linen.BatchNorm, linen.BatchRenorm])
def test_evaluation_straight_after_init_is_close_to_the_input(layer):
    variables = cheap_jit(layer(False, axis_name="not mapped").init)(KEY, X)
    close(cheap_call(layer(True).apply, variables, X), X)


def test_masked_batch_norm_across_devices_counts_values():
    x = np.float32([[0, 9, 9], [2, 4, 6], [np.nan] * 3])[..., None]
    mask = np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]])[..., None]
    layer = linen.BatchNorm(False, momentum=0, axis_name="i")
    y, state = cheap_pmap(functools.partial(init_and_call, layer), "i")(x, mask)
    trees_close(state["batch_stats"], {"mean": 3, "var": 5})
    close(np.asarray(y)[1, :, 0], np.array([-1, 1, 3]) / 5**0.5)


@pytest.mark.parametrize("name", [*FIVE, "BatchRenorm"])
def test_a_fully_masked_batch_changes_nothing(name):
    layer = getattr(linen, name)(**FIVE.get(name, FIVE["BatchNorm"]))

    @cheap_jit
    def run(x, mask):
        variables = layer.init(KEY, x)
        apply = functools.partial(layer.apply, mask=mask, mutable=["batch_stats"])
        y, pull_back, state = jax.vjp(apply, variables, x, has_aux=True)
        return (
            y,
            pull_back(jnp.ones_like(y)),
            state.get("batch_stats"),
            variables.get("batch_stats"),
        )

    y, gradients, after, before = run(X * np.nan, np.zeros((4, 1, 1, 1), bool))
    assert np.isfinite(y).all()
    assert not any(np.any(gradient) for gradient in jax.tree.leaves(gradients))
    trees_close(after, before, rtol=0, atol=0)


def test_batch_norm_trains_on_a_single_value():
    _, state = fresh(linen.BatchNorm(False, momentum=0.5), np.float32([[[[2, 4]]]]))
    close([state["batch_stats"]["mean"], state["batch_stats"]["var"]], [[1, 2], [0.5, 0.5]])


def test_group_norm_takes_a_mask_whose_last_axis_is_one():
    mask = MASK[..., :1]
    y, _ = fresh(linen.GroupNorm(2, epsilon=1e-5), X, mask=mask)
    close(y * mask, reference.norm("group", X, mask=mask))


@pytest.mark.parametrize(
    ("ramp_steps", "steps", "r", "d"),
    [(10, 0, 1, 0), (10, 5, 2, 2.5), (10, 99, 3, 5), (0, 0, 3, 5)],
)
def test_batch_renorm_ramps_its_limits(ramp_steps, steps, r, d):
    # A mean of 20 and a deviation of 10, against running values of 0 and 1: both limits bind.
    layer = linen.BatchRenorm(False, momentum=0.9, ramp_steps=ramp_steps, use_scale=False)
    running = {"mean": np.zeros(1), "var": np.ones(1), "steps": np.float32(steps)}
    variables = {"params": {"bias": np.ones(1)}, "batch_stats": running}
    y, state = train(layer, variables, np.float32([[10], [30]]))
    close(y, [[1 + d - r], [1 + d + r]])
    trees_close(state["batch_stats"], {"mean": 2, "var": 10.9, "steps": steps + 1})
    assert state["batch_stats"]["steps"].dtype == jnp.float32


def test_feature_norm():
    close(cheap_call(linen.FeatureNorm().apply, {}, X), reference.norm("feature", X, epsilon=1e-6))


def from_key(key, shape, dtype):
    """Depends on the key, without the generator that is slow to compile."""
    return jnp.sin(normal(0, *shape) + (jax.random.key_data(key)[0] % 100).astype(dtype))


@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.parametrize(
    ("ours", "plain", "arguments"),
    [
        (linen.StandardizedDense, nn.Dense, {}),
        (linen.StandardizedConv, nn.Conv, {"kernel_size": (2, 2), "feature_group_count": 2}),
        (linen.StandardizedConv, nn.Conv, {"kernel_size": 3, "mask": normal(0, 3, 6, 4) > 0}),
    ],
)
def test_standardized_layers_are_plain_ones_with_another_kernel(ours, plain, arguments, rho):
    arguments = {"features": 4, "kernel_init": from_key, "bias_init": from_key, **arguments}
    ours, plain = ours(rho=rho, **arguments), plain(**arguments)
    params, raw = cheap_jit(lambda: [layer.init(KEY, X)["params"] for layer in (ours, plain)])()
    trees_close(params, raw if rho else {**raw, "gain": np.ones(4)}, rtol=0, atol=0)

    gain = normal(1, 4)
    kernel, mask = np.asarray(raw["kernel"]), arguments.get("mask", True)
    fan_in, _, _ = reference.moments(kernel, tuple(range(kernel.ndim - 1)), mask)
    kernel = reference.norm("batch", kernel, rho or gain / np.sqrt(fan_in), mask=mask, epsilon=0)
    y, _ = train(ours, {"params": params if rho else {**params, "gain": gain}}, X)
    close(y, train(plain, {"params": {**raw, "kernel": kernel}}, X)[0])


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (linen.GroupNorm(5), X, "num_groups=5 .* 6 channels"),
        (linen.GroupNorm(None, 4), X, "group_size=4 .* 6 channels"),
        (linen.GroupNorm(group_size=2), X, "num_groups=32 and group_size=2.* num_groups=None"),
        (linen.GroupNorm(2, reduction_axes=(1, 2)), X, r"reduction_axes=\(1, 2\).* add -1"),
        (linen.InstanceNorm(), X[:, :1, :1], "single element"),
        (linen.InstanceNorm(feature_axes=0), X, "feature_axes=0 .* the batch"),
        (linen.LayerNorm(), X[..., :1], "single element"),
        (linen.BatchNorm(False, axis=4), X, "axis=4 .* from -4 to 3"),
        (linen.BatchNorm(False, momentum=2), X, "momentum=2 .* from 0 to 1"),
        (linen.BatchRenorm(False, ramp_steps=-1), X, "ramp_steps=-1"),
    ],
)
def test_errors(layer, x, message):
    with pytest.raises(ValueError, match=message):
        fresh(layer, x)
