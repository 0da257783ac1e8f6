"""Joins a tree of small arrays into one.

Each array of its own costs a kernel to compile and to launch, and a transfer to the host.
"""

import dataclasses
import itertools
import math
from typing import Generic

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from normfed.adapters.variables import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Generic[Tree]):
    """A tree's values, end to end on the last axis. Stacking it stacks all the tree's arrays."""

    values: Float[Array, "*stacked size"]
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})
    leaves: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Tree:
        """The tree. If the values have come to the host, NumPy does the work."""
        stacked = self.values.shape[:-1]
        ends = itertools.accumulate((math.prod(leaf.shape) for leaf in self.leaves), initial=0)
        arrays = [
            self.values[..., start:stop].reshape(stacked + leaf.shape).astype(leaf.dtype)
            for leaf, (start, stop) in zip(self.leaves, itertools.pairwise(ends), strict=True)
        ]
        return jax.tree.unflatten(self.structure, arrays)


def pack(tree: Tree) -> Packed[Tree]:
    """The values become floats of at least 32 bits, which hold whole numbers only up to 2^24."""
    arrays, structure = jax.tree.flatten(tree)
    dtype = jnp.result_type(jnp.float32, *arrays)
    values = jnp.concatenate([jnp.zeros(0, dtype), *(x.ravel().astype(dtype) for x in arrays)])
    return Packed(values, structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))
