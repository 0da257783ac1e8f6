import jax
import jax.numpy as jnp
import numpy as np

from normfed.federated.parallel.packing import pack


def tree(shift):
    return {
        "count": jnp.int32(2**24 - 3) + shift,
        "flags": jnp.array([True, False]),
        "matrix": jnp.arange(6.0).reshape(2, 3) + shift,
        "narrow": jnp.array([0.5, np.nan, np.inf], jnp.bfloat16),
        "nothing": (None, jnp.zeros((0, 2))),
    }


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(np.float64(a), np.float64(b), strict=True)


def test_a_tree_travels_as_one_array_and_keeps_its_values_shapes_and_types():
    packed = pack(tree(0))
    assert [leaf.shape for leaf in jax.tree.leaves(packed)] == [(1 + 2 + 6 + 3,)]
    assert_same(packed.unpack(), tree(0))


def test_stacked_trees_are_unpacked_by_numpy_on_the_host():
    found = jax.device_get(jax.vmap(lambda shift: pack(tree(shift)))(jnp.arange(3))).unpack()
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(found))
    assert_same(found, jax.tree.map(lambda *leaves: np.stack(leaves), *map(tree, range(3))))


def test_a_tree_without_arrays_can_be_packed():
    assert pack({"layers": {}}).unpack() == {"layers": {}}
