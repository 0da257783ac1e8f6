"""The interface of a transform, which a client applies to its upload."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from normfed.federated.uploads.upload import Upload


class Sender(NamedTuple):
    """Who is uploading, and when.

    Attributes:
      round: the round, from 1.
      client: the client's id.
      key: a random key that depends on the seed, the round and the client alone.
    """

    round: Int[Array, ""]
    client: Int[Array, ""]
    key: PRNGKeyArray


class Transform(NamedTuple):
    """A change to each client's upload, such as clipping or quantization.

    Attributes:
      apply: `(upload, state, sender) -> (upload, state)`. Shapes must stay as they are.
      init: gives a client's first state from an upload of zeros. The client keeps its state from
        one round that it trains in to the next.
      needs_all_statistics: whether the transform would be wrong if statistics reached the server
        outside the upload. If so, policies that exchange more, such as `recompute`, are refused.
      bits: from the shapes of an upload, the bits that its `update` is sent in. By default every
        value is counted in full.
    """

    apply: Callable[[Upload, PyTree[Array], Sender], tuple[Upload, PyTree[Array]]]
    init: Callable[[Upload], PyTree[Array]] = lambda upload: ()
    needs_all_statistics: bool = True
    bits: Callable[[Upload], int] | None = None


def plain_bits(tree: PyTree[Array | jax.ShapeDtypeStruct]) -> int:
    """The bits in the arrays of a tree, without compression."""
    return sum(8 * leaf.dtype.itemsize * leaf.size for leaf in jax.tree.leaves(tree))


def chain(*transforms: Transform) -> Transform:
    """Applies the transforms in order, each with its own state and its own random key.

    The bits that are sent are those of the last transform that counts them.
    """

    def init(upload: Upload) -> tuple[PyTree[Array], ...]:
        return tuple(transform.init(upload) for transform in transforms)

    def apply(
        upload: Upload, states: tuple[PyTree[Array], ...], sender: Sender
    ) -> tuple[Upload, tuple[PyTree[Array], ...]]:
        new_states = []
        for i, (transform, state) in enumerate(zip(transforms, states, strict=True)):
            key = jax.random.fold_in(sender.key, i)
            upload, state = transform.apply(upload, state, sender._replace(key=key))
            new_states.append(state)
        return upload, tuple(new_states)

    bits = next((each.bits for each in reversed(transforms) if each.bits), None)
    return Transform(apply, init, any(each.needs_all_statistics for each in transforms), bits)
