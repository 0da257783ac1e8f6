"""Divides a split among clients. A client is an array of indices into the split.

- Under `classes` and `shards` a client gets `classes_per_client` shards of `examples_per_class`
  examples, and shards that nobody draws are unused. With `examples_per_class=0` they are sized to
  use all the data, and `classes` needs at least as many shards as classes.
- Under `dirichlet`, clients above `min_examples` give up random examples in proportion to their
  surplus. Those below receive them, first of the classes that they hold most of. Repeating the draw
  until no client is too small, as other libraries do, may never end at a small `alpha`. The higher
  the floor, the further the result is from a plain Dirichlet draw.
- Under `quantity` every client gets `min_examples`, or at least one, and the rest is drawn.
- Under `natural` and `file`, smaller clients are left out with a warning. Under any other kind they
  are an error.
"""

import math
from typing import NamedTuple

import numpy as np
from absl import logging
from jaxtyping import Int

from normfed.data import limits
from normfed.data.dataset import Split
from normfed.errors import InputError, look_up

_Clients = list[np.ndarray]


class _Options(NamedTuple):
    num_clients: int
    classes_per_client: int
    examples_per_class: int
    alpha: float
    min_examples: int


def partition(
    split: Split,
    kind: str,
    *,
    num_clients: int,
    classes_per_client: int = 2,
    examples_per_class: int = 0,
    alpha: float = 0.5,
    min_examples: int = 0,
    seed: int = 0,
) -> list[Int[np.ndarray, " _examples"]]:
    """Returns each client's indices into `split`, in ascending order.

    No example goes to two clients. All are used, unless `examples_per_class` is set or
    `min_examples` leaves out natural clients.

    Args:
      split: the training examples.
      kind: one of `PARTITIONS`.
      num_clients: ignored by `natural`, which makes one client for each id in the split.
      classes_per_client: the number of shards that each client gets, in `classes` and `shards`.
      examples_per_class: the size of such a shard. At 0, the shards are sized to use all the data.
      alpha: the concentration of `dirichlet` and `quantity`; smaller is more uneven.
      min_examples: the fewest examples that a client may hold. At 0, `dirichlet` may leave clients
        empty.
      seed: the same seed gives the same clients.
    """
    divide = look_up("partition.kind", kind, _KINDS)
    _check_at_least("examples_per_class", examples_per_class, 0)
    _check_at_least("min_examples", min_examples, 0)
    if kind != "natural":
        _check_enough_examples(len(split.y), num_clients, min_examples)

    options = _Options(num_clients, classes_per_client, examples_per_class, alpha, min_examples)
    clients = divide(split, options, np.random.default_rng([seed, *b"partition"]))
    if (smallest := min(map(len, clients))) < min_examples:
        raise InputError(
            f"partition.kind={kind} gives a client {smallest} examples, below "
            f"partition.min_examples={min_examples}. Lower that, or make the shards larger."
        )
    return [np.sort(client) for client in clients]


def client_test_sets(
    train: Split, clients: list[Int[np.ndarray, " _examples"]], test: Split, *, size: int, seed: int
) -> list[Int[np.ndarray, " _examples"]]:
    """Returns, for each client, indices into `test` of examples like its own.

    If both splits have client ids, `clients` must be the natural partition, and each gets the
    test examples with its id. Otherwise each gets `size` examples in its own class proportions,
    among the classes that `test` has. Clients may share examples; one client gets an example
    twice only if its class has too few. A client that nothing matches gets none.

    `size` may be at most 100,000, and `size` times the number of clients at most 100 million.
    """
    if train.client is not None and test.client is not None:
        by_id = _group(test.client, max(train.client.max(), test.client.max()) + 1)
        return [by_id[train.client[client[0]]] if len(client) else client for client in clients]
    _check_test_set_size(size, len(clients))
    rng = np.random.default_rng([seed, *b"client_test_sets"])
    pool = np.concatenate(_by_class(test.y, rng))
    supply = np.bincount(test.y, minlength=train.y.max() + 1)
    starts, dealt = np.cumsum(supply) - supply, np.zeros_like(supply)
    sets = []
    for client in clients:
        own = train.y[client]
        classes, held = np.unique(own[supply[own] > 0], return_counts=True)
        counts = _apportion(size if len(classes) else 0, held)
        # The client takes the next examples of each class, which starts over when it runs out.
        labels = np.repeat(classes, counts)
        turn = (
            dealt[labels] + np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
        )
        dealt[classes] += counts
        # Each set is shuffled, so that a batch of it does not hold just one class.
        sets.append(rng.permutation(pool[starts[labels] + turn % supply[labels]]))
    return sets


def large_enough(clients: _Clients, min_examples: int) -> list[int]:
    """The positions of the given clients that `partition.min_examples` leaves."""
    kept = [i for i, client in enumerate(clients) if len(client) >= min_examples]
    if not kept:
        raise InputError(
            f"partition.min_examples={min_examples} leaves no client: "
            f"the largest has {max(map(len, clients))} examples."
        )
    if dropped := len(clients) - len(kept):
        logging.warning("partition.min_examples drops %d of %d clients.", dropped, len(clients))
    return kept


def _iid(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Gives each client an equal random share."""
    return np.array_split(rng.permutation(len(split.y)), options.num_clients)


def _classes(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Gives each client random shards that hold one class each, as in Du et al. 2022."""
    by_class = _by_class(split.y, rng)
    num_shards = _count_shards(len(split.y), options)
    if size := options.examples_per_class:
        shards = [shard for members in by_class for shard in _whole_shards(members, size)]
        return _draw_shards(shards, options, rng)
    if num_shards < len(by_class):
        raise InputError(
            f"{num_shards} single-class shards cannot hold all {len(by_class)} classes. Raise "
            "partition.num_clients or partition.classes_per_client, or use partition.kind=shards."
        )
    # Each class gets one shard, and the remaining shards go to the classes by their size.
    spare = np.array([len(members) - 1 for members in by_class])
    counts = 1 + _apportion(num_shards - len(by_class), spare)
    shards = [
        s for members, n in zip(by_class, counts, strict=True) for s in np.array_split(members, n)
    ]
    return _draw_shards(shards, options, rng)


def _shards(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Cuts the data, sorted by label, into shards that may span classes (McMahan et al. 2017)."""
    ordered = np.concatenate(_by_class(split.y, rng))
    num_shards = _count_shards(len(ordered), options)
    if size := options.examples_per_class:
        return _draw_shards(_whole_shards(ordered, size), options, rng)
    return _draw_shards(np.array_split(ordered, num_shards), options, rng)


def _dirichlet(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Skews the labels: each class is divided in proportions that are drawn for that class."""
    by_class = _by_class(split.y, rng)
    counts = np.stack([_apportion(len(members), _shares(options, rng)) for members in by_class])
    return _top_up(_deal(by_class, counts), split.y, options.min_examples, rng)


def _quantity(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Skews the sizes: each client gets the minimum, and a Dirichlet share of the rest."""
    floor = max(options.min_examples, 1)
    sizes = floor + _apportion(len(split.y) - floor * options.num_clients, _shares(options, rng))
    return _cut(rng.permutation(len(split.y)), sizes)


def _natural(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Returns the data's own clients, in the order of their ids."""
    if split.client is None:
        raise InputError(
            "partition.kind=natural needs a client id for each example: "
            "client_train in an .npz, or data.client_feature for a table, IDX files or TFDS."
        )
    clients = [client for client in _group(split.client) if len(client)]
    return [clients[i] for i in large_enough(clients, options.min_examples)]


_KINDS = {
    "iid": _iid,
    "classes": _classes,
    "shards": _shards,
    "dirichlet": _dirichlet,
    "quantity": _quantity,
    "natural": _natural,
}
PARTITIONS = tuple(_KINDS)


def _check_at_least(field: str, value: int, least: int) -> None:
    if value < least:
        raise InputError(f"partition.{field}={value} must be at least {least}.")


def _check_enough_examples(num_examples: int, num_clients: int, min_examples: int) -> None:
    _check_at_least("num_clients", num_clients, 1)
    if num_clients > num_examples:
        raise InputError(
            f"partition.num_clients={num_clients} is more clients than the {num_examples} "
            "training examples. Lower it."
        )
    if num_clients * min_examples > num_examples:
        raise InputError(
            f"{num_clients} clients of {min_examples} need more than the {num_examples} training "
            f"examples. Lower partition.min_examples to {num_examples // num_clients}, "
            "or partition.num_clients."
        )


def _check_test_set_size(size: int, num_clients: int) -> None:
    field = f"evaluation.examples_per_client={size}"
    if size < 1:
        raise InputError(f"{field}: a client's test set needs at least one example.")
    if size > limits.MAX_TEST_EXAMPLES_PER_CLIENT:
        raise InputError(
            f"{field} is above the limit of {limits.MAX_TEST_EXAMPLES_PER_CLIENT:,}. Lower it."
        )
    most = limits.MAX_TEST_EXAMPLES_OF_ALL_CLIENTS
    if int(size) * num_clients > most:
        raise InputError(
            f"{field} for each of {num_clients:,} clients is above the limit of {most:,} test "
            f"examples in all. Lower it to {most // num_clients:,}."
        )


def _count_shards(num_examples: int, options: _Options) -> int:
    _check_at_least("classes_per_client", options.classes_per_client, 1)
    num_shards = options.num_clients * options.classes_per_client
    if num_shards > num_examples:
        raise InputError(
            f"{num_shards} shards are more than the {num_examples} training examples. "
            "Lower partition.num_clients or partition.classes_per_client."
        )
    return num_shards


def _whole_shards(indices: np.ndarray, size: int) -> _Clients:
    return [indices[end - size : end] for end in range(size, len(indices) + 1, size)]


def _draw_shards(shards: _Clients, options: _Options, rng: np.random.Generator) -> _Clients:
    shape = options.num_clients, options.classes_per_client
    if math.prod(shape) > len(shards):
        raise InputError(
            f"{shape[0]} clients with {shape[1]} shards each need {math.prod(shape)} shards of "
            f"{options.examples_per_class} examples, but the data makes {len(shards)}. Lower "
            "partition.num_clients or partition.examples_per_class (0 fits the shards to the data)."
        )
    drawn = rng.choice(len(shards), shape, replace=False)
    return [np.concatenate([shards[i] for i in own]) for own in drawn]


def _shares(options: _Options, rng: np.random.Generator) -> np.ndarray:
    if not 0 < options.alpha < math.inf:
        raise InputError(f"partition.alpha={options.alpha} must be positive and finite.")
    return rng.dirichlet(np.full(options.num_clients, options.alpha))


def _top_up(clients: _Clients, y: np.ndarray, least: int, rng: np.random.Generator) -> _Clients:
    """Fills clients up to `least` examples, which the others give in proportion to their surplus.

    The usual remedy, drawing again until no client is too small, may never end at a small alpha.
    """
    sizes = np.array([len(client) for client in clients])
    needs = np.maximum(least - sizes, 0)
    if not needs.any():
        return clients
    gives = _apportion(needs.sum(), np.maximum(sizes - least, 0))
    clients = [rng.permutation(client) for client in clients]
    moved = np.concatenate([client[:n] for client, n in zip(clients, gives, strict=True)])
    by_class = [moved[positions] for positions in _group(y[moved], y.max() + 1)]
    supply = np.array([len(members) for members in by_class])
    counts = np.zeros((len(by_class), len(clients)), int)
    for k in np.flatnonzero(needs):
        # A client takes its own main classes first, then the most plentiful, so the skew survives.
        wanted = np.lexsort((-supply, -np.bincount(y[clients[k]], minlength=len(by_class))))
        counts[wanted, k] = np.diff(np.minimum(np.cumsum(supply[wanted]), needs[k]), prepend=0)
        supply -= counts[:, k]
    gains = _deal(by_class, counts)
    return [np.concatenate([c[n:], gain]) for c, n, gain in zip(clients, gives, gains, strict=True)]


def _apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Returns whole numbers that sum to `total`, each within 1 of its share by weight."""
    if total == 0:
        return np.zeros(len(weights), int)
    running = np.cumsum(weights)
    return np.diff(np.floor(running * total / running[-1] + 0.5).astype(int), prepend=0)


def _deal(by_class: list[np.ndarray], counts: np.ndarray) -> _Clients:
    """Gives client k the next `counts[c, k]` examples of class c, reusing a class that runs out."""
    dealt = np.concatenate([np.resize(p, n.sum()) for p, n in zip(by_class, counts, strict=True)])
    num_clients = counts.shape[1]
    owner = np.concatenate([np.repeat(np.arange(num_clients), n) for n in counts])
    return [dealt[positions] for positions in _group(owner, num_clients)]


def _by_class(y: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the shuffled indices of each class that occurs."""
    return [rng.permutation(members) for members in _group(y) if len(members)]


def _group(ids: np.ndarray, num_ids: int = 0) -> list[np.ndarray]:
    """Returns the positions at which each of 0, 1, 2, ... occurs in `ids`."""
    return _cut(np.argsort(ids, kind="stable"), np.bincount(ids, minlength=num_ids))


def _cut(indices: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    return np.split(indices, np.cumsum(sizes)[:-1])
