import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normfed import ops
from tests.ops import reference
from tests.ops.reference import cheap_call, cheap_jit, close, normal, quick, trees_close


@pytest.mark.parametrize("hidden", [-10, np.nan, np.inf, 3e38])
def test_masked_values_do_not_count(hidden):
    x = np.float32([*range(1, 11), *[hidden] * 10])
    close(ops.moments(x, 0, mask=np.arange(20) < 10), (10, 5.5, 8.25))


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.float16, jnp.bfloat16, jnp.float8_e5m2])
def test_statistics_are_float32_and_of_one_shape(dtype):
    result = cheap_jit(lambda x: ops.moments(x, 0))(np.array([[0, 128], [64, 192]], dtype))
    assert [(field.dtype, field.shape) for field in result] == [(jnp.float32, (2,))] * 3
    close(result, [[2, 2], [32, 160], [1024, 1024]])


def test_an_empty_set_has_zero_moments():
    close(cheap_call(ops.moments, np.ones(3), axes=0, mask=False), (0, 0, 0))
    close(cheap_call(ops.moments, np.ones(0), axes=0), (0, 0, 0))
    close(ops.pool_moments(ops.Moments([0, 0], [np.nan, 1], [np.nan, 1])), (0, 0, 0))


@quick
@given(st.data())
def test_moments_match_numpy(data):
    shape = data.draw(st.lists(st.integers(2, 4), min_size=1, max_size=5))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    mask = normal(0, *(data.draw(st.sampled_from([size, 1])) for size in shape)) > -0.5
    x = normal(1, *shape) + data.draw(st.sampled_from([1e5, -30, 2, 0]))
    actual = cheap_jit(lambda x: ops.moments(x, axes, mask=mask))(x)
    close(actual, [field.squeeze(axes) for field in reference.moments(x, axes, mask)])


@settings(quick, max_examples=40)
@given(
    st.lists(st.integers(0, 3), min_size=12, max_size=12),
    st.floats(-100, 100),
    st.integers(0, 99),
)
def test_pooling_any_split_gives_the_moments_of_the_whole(owner, offset, seed):
    x = normal(seed, 12, 3) + np.float32(offset)
    masks = np.arange(4)[:, None, None] == np.array(owner)[:, None]
    pooled = _pool_rows(np.broadcast_to(x, (4, 12, 3)), masks)
    close(pooled, [field[0] for field in reference.moments(x, 0)])


@cheap_jit
def _pool_rows(x, mask):
    return ops.pool_moments(ops.moments(x, 1, mask=mask))


@pytest.mark.parametrize("count", [[1, 3], [0.1, 0.3]])
@pytest.mark.parametrize("order", [1, -1])
def test_pooling_adds_the_variance_between_parts(count, order):
    parts = ops.Moments(count[::order], [0.0, 4.0][::order], [1.0, 1.0])
    close(ops.pool_moments(parts), (sum(count), 3, 4))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_vector_of_counts_runs_along_the_parts(axis):
    mean = np.moveaxis(np.float32([[0, 8], [4, 0]]), 0, axis)
    pool = cheap_jit(ops.pool_moments, static_argnums=1)
    pooled = pool(ops.Moments([1, 3], mean, np.ones((2, 2))), axis)
    close(pooled, [[4, 4], [3, 2], [4, 13]])


def test_pooling_survives_a_large_offset_and_an_empty_part_of_nans():
    parts = ops.Moments([1, 3, 0], [1e6, 1e6 + 4, np.nan], [1, 1, np.nan])
    close(ops.pool_moments(parts), (4, 1e6 + 3, 4), rtol=0)


def test_gradients_pass_through_pooling():
    def spread(x):
        pooled = ops.pool_moments(ops.moments(x, 1))
        return pooled.mean + pooled.var

    x = normal(0, 3, 4)
    trees_close(cheap_jit(jax.grad(spread))(x), (1 + 2 * (x - x.mean())) / 12)


def test_the_variance_of_a_constant_has_its_true_curvature():
    hessian = cheap_jit(jax.hessian(lambda x: ops.moments(x, 0).var))(np.full(4, 7.0))
    close(hessian, (np.eye(4) - 1 / 4) / 2)
