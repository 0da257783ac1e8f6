"""The form that every data set takes once it is loaded."""

import hashlib
from typing import Any, NamedTuple, Self

import numpy as np

from normfed.data.limits import check_size
from normfed.errors import InputError

INPUTS = ("pixels", "table", "tokens")
LABELS = ("classes", "flags", "numbers", "tokens", "arrays")

Encoding = dict[str, Any]


class Split(NamedTuple):
    """Labelled examples.

    Attributes:
      x: (examples, height, width, channels) or (examples, features), as uint8 or float32; or
        (examples, length) int32 token ids, of which 0 is padding.
      y: int32 labels from 0 to classes - 1, or the other targets that `from_arrays` describes.
      client: the int32 id of each example's owner, numbered alike in all splits, or None.
    """

    x: np.ndarray
    y: np.ndarray
    client: np.ndarray | None = None


class _DatasetItems(NamedTuple):
    train: Split
    test: Split
    class_names: tuple[str, ...]


class Dataset(_DatasetItems):
    """A training and a test split, which unpacks as `train, test, class_names`.

    Attributes:
      train: the examples that are divided among the clients.
      test: the examples that models are evaluated on.
      class_names: label `i` in `Split.y` stands for `class_names[i]`. For other targets, they name
        the flags, the numbers or the tokens, so that a model always has `num_classes` outputs.
      client_names: the ids that the data's author gave to the clients. Code `i` in `Split.client`
        stands for `client_names[i]`. It is empty if the data has no client ids.
      inputs: what `Split.x` holds, which decides how it is scaled: `pixels`, `table` or `tokens`.
      encoding: how `encode` turns raw rows or text into `Split.x`, as data that JSON can hold. It
        is None if the examples came as arrays.

    The last three are not items of the tuple, because programs rely on unpacking exactly three.
    """

    _client_names: tuple[str, ...] = ()
    _inputs: str = "pixels"
    _encoding: Encoding | None = None

    def __new__(
        cls,
        train: Split,
        test: Split,
        class_names: tuple[str, ...],
        client_names: tuple[str, ...] = (),
        inputs: str = "pixels",
        encoding: Encoding | None = None,
    ) -> Self:
        dataset = super().__new__(cls, train, test, class_names)
        dataset._client_names = tuple(client_names)
        dataset._inputs, dataset._encoding = inputs, encoding
        return dataset

    @property
    def client_names(self) -> tuple[str, ...]:
        return self._client_names

    @property
    def inputs(self) -> str:
        return self._inputs

    @property
    def encoding(self) -> Encoding | None:
        return self._encoding

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def _replace(self, /, **changes: Any) -> Self:  # type: ignore[override]
        """Returns a copy with some attributes changed, whether or not they are items."""
        names = "client_names", "inputs", "encoding"
        others = {name: changes.pop(name, getattr(self, name)) for name in names}
        train, test, class_names = super()._replace(**changes)
        return type(self)(train, test, class_names, **others)

    __replace__ = _replace  # type: ignore[assignment]  # what `copy.replace` calls


def fingerprint(dataset: Dataset) -> str:
    """Returns a hash of every example, label and client id, in order."""
    digest = hashlib.sha256(str(dataset.num_classes).encode())
    if dataset.inputs != "pixels":  # Hashes of pixels are recorded in released workdirs.
        digest.update(dataset.inputs.encode())
    for array in (*dataset.train, *dataset.test):
        if array is None:
            digest.update(b"none")
        else:
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Returns `(rest, held)`, where `held` is a random `fraction` of the examples.

    Every class gives that fraction, to within rounding, and keeps at least one example. If the
    split has client ids, the same holds for every client instead. Targets other than classes
    play no part. Both parts keep their order.
    """
    if not 0 <= fraction < 1:
        raise InputError(f"The fraction to hold out must be from 0 to below 1, not {fraction}.")
    rng = np.random.default_rng([seed, *b"hold_out"])
    owners = _classes(split.y) if split.client is None else split.client
    _, group, sizes = np.unique(owners, return_inverse=True, return_counts=True)
    order = np.lexsort((rng.random(len(group)), group))
    group = group[order]
    rank = np.arange(len(group)) - (np.cumsum(sizes) - sizes)[group]
    # Each group's examples get evenly spaced positions in [0, 1), so that holding out the lowest
    # positions takes the same share of every group. A group's last example is never held out.
    position = (rank + rng.random(len(sizes))[group]) / sizes[group]
    position[rank == sizes[group] - 1] = np.inf

    spare = len(group) - len(sizes)
    if fraction and not spare:
        kind = "class" if split.client is None else "client"
        raise InputError(f"No example can be held out, because each {kind} has only one.")
    count = min(max(round(fraction * len(group)), 1), spare) if fraction else 0
    held = np.zeros(len(group), bool)
    held[order[np.argsort(position, kind="stable")[:count]]] = True
    check_size(split.x.nbytes, "Holding out examples copies the data, which")
    return select(split, ~held), select(split, held)


def ranks(groups: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's place in its group when they are taken in `order`, and its size."""
    sizes = np.bincount(groups)
    order = order[np.argsort(groups[order], kind="stable")]
    rank = np.empty(len(groups), int)
    rank[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return rank, sizes[groups]


def fifth(size: np.ndarray) -> np.ndarray:
    """How many of a client's `size` examples are for testing: at least one, but never all."""
    return np.minimum(np.maximum((size + 2) // 5, 1), size - 1)


def _classes(y: np.ndarray) -> np.ndarray:
    return y if y.ndim == 1 and y.dtype.kind != "f" else np.zeros(len(y), int)


def select(split: Split, mask: np.ndarray) -> Split:
    return Split(split.x[mask], split.y[mask], None if split.client is None else split.client[mask])
