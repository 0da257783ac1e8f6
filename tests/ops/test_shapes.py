"""The shapes in the annotations are those that the ops take and give."""

import inspect
import typing

import jax
import jax.numpy as jnp
import jaxtyping
import pytest

from normfed import ops

CHANNELS = jnp.ones(6)
MOMENTS = ops.Moments(CHANNELS, CHANNELS, CHANNELS)
ARGUMENTS = {
    **dict.fromkeys(["x", "kernel"], jnp.ones((2, 3, 5, 6))),
    **dict.fromkeys(["scale", "bias", "gain", "threshold"], CHANNELS),
    **dict.fromkeys(["statistics", "running"], MOMENTS),
    "mask": jnp.ones((2, 1, 1, 1), bool),
    "num_groups": 2,
}


def fits(value, annotation):
    return any(isinstance(value, each) for each in typing.get_args(annotation) or [annotation])


@pytest.mark.parametrize("name", [name for name in ops.__all__ if "moments" not in name.lower()])
def test_an_op_has_the_shapes_that_it_declares(name):
    op = getattr(ops, name)
    signature = inspect.signature(op)
    given = {key: value for key, value in ARGUMENTS.items() if key in signature.parameters}
    y = jax.tree.leaves(jax.eval_shape(lambda: op(**given)))[0]
    with jaxtyping.jaxtyped("context"):
        for key, value in given.items():
            assert fits(value, signature.parameters[key].annotation), key
        assert fits(jnp.zeros(y.shape, y.dtype), signature.return_annotation)
        assert not fits(jnp.zeros(y.shape[1:], y.dtype), signature.return_annotation)
