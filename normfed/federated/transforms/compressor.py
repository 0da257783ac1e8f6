"""What the compressing transforms share: which arrays they compress, and how bits are counted."""

from collections.abc import Callable

from normfed.adapters.layers import Layers
from normfed.adapters.variables import Variables
from normfed.errors import InputError
from normfed.federated.transforms.base import plain_bits
from normfed.federated.uploads.upload import Upload


def compressible(update: Variables, layers: Layers) -> Variables:
    """All the parameters but those of the norms, which are few, and on which much depends."""
    chosen = {k: v for k, v in update.items() if k[0] == "params" and not layers.is_of_norm(k[1:])}
    if not chosen:
        raise InputError(
            "Compression spares the norms' parameters, and the clients upload no others, so it "
            "would have no effect. Set compression.kind=none, or train and share more layers."
        )
    return chosen


def counting(layers: Layers, bits_for_size: Callable[[int], int]) -> Callable[[Upload], int]:
    """A transform's `bits`, from the bits that an array of each size is compressed to."""

    def bits(upload: Upload) -> int:
        chosen = compressible(upload.update, layers)
        compressed = sum(bits_for_size(array.size) for array in chosen.values())
        return plain_bits(upload.update) - plain_bits(chosen) + compressed

    return bits
