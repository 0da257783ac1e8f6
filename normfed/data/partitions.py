"""Divides a split among clients. A client is an array of indices into the split."""

import math
from typing import NamedTuple

import numpy as np
from absl import logging

from normfed.data.dataset import Split
from normfed.errors import InputError, choose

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
) -> list[np.ndarray]:
    """Returns each client's indices into `split`, in ascending order.

    No example goes to two clients. All are used, unless `examples_per_class` is set or
    `min_examples` leaves out natural clients.

    Args:
      split: the training examples.
      kind: one of `PARTITIONS`.
      num_clients: ignored by `natural`, which makes one client for each id in the split.
      classes_per_client: shards a client, for `classes` and `shards`.
      examples_per_class: examples a shard, for the same two; 0 spreads all the data over them.
      alpha: the concentration of `dirichlet` and `quantity`; smaller is more uneven.
      min_examples: the least a client holds. At 0, `dirichlet` may leave clients empty.
      seed: the same seed gives the same clients.
    """
    divide = choose("partition.kind", kind, _KINDS)
    _check_at_least("examples_per_class", examples_per_class, 0)
    _check_at_least("min_examples", min_examples, 0)
    if kind != "natural":
        _check_enough_examples(len(split.y), num_clients, min_examples)
    if examples_per_class and kind not in ("classes", "shards"):
        logging.warning("partition.kind=%s ignores partition.examples_per_class.", kind)

    options = _Options(num_clients, classes_per_client, examples_per_class, alpha, min_examples)
    clients = divide(split, options, np.random.default_rng([seed, *b"partition"]))
    if (smallest := min(map(len, clients))) < min_examples:
        raise InputError(
            f"partition.kind={kind} gives a client {smallest} examples, below "
            f"partition.min_examples={min_examples}. Lower that, or make the shards larger."
        )
    return [np.sort(client) for client in clients]


def client_test_sets(
    train: Split, clients: list[np.ndarray], test: Split, *, size: int, seed: int
) -> list[np.ndarray]:
    """Returns, for each client, indices into `test` of examples like its own.

    If both splits have client ids, `clients` must be the natural partition, and each gets the
    test examples with its id. Otherwise each gets `size` examples in its own class proportions,
    among the classes that `test` has. Clients may share examples; one client gets an example
    twice only if its class has too few. A client that nothing matches gets none.
    """
    if train.client is not None and test.client is not None:
        by_id = _group(test.client, max(train.client.max(), test.client.max()) + 1)
        return [by_id[train.client[client[0]]] if len(client) else client for client in clients]
    if size < 1:
        raise InputError(f"A client's test set needs at least one example, not {size}.")
    classes = np.unique(test.y)
    counts = np.zeros((len(classes), len(clients)), int)
    for k, client in enumerate(clients):
        held = np.bincount(train.y[client], minlength=classes[-1] + 1)[classes]
        if held.any():
            counts[:, k] = _apportion(size, held)
    rng = np.random.default_rng([seed, *b"client_test_sets"])
    # Shuffled, so that a batch of them does not hold a single class.
    return [rng.permutation(client) for client in _deal(_by_class(test.y, rng), counts)]


def _iid(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Equal random shares."""
    return np.array_split(rng.permutation(len(split.y)), options.num_clients)


def _classes(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Shards of a single class each, as in Du et al. 2022."""
    pools = _by_class(split.y, rng)
    num_shards = _count_shards(len(split.y), options)
    if size := options.examples_per_class:
        shards = [shard for pool in pools for shard in _whole_shards(pool, size)]
        return _draw_shards(shards, options, rng)
    if num_shards < len(pools):
        raise InputError(
            f"{num_shards} single-class shards cannot hold all {len(pools)} classes. Raise "
            "partition.num_clients or partition.classes_per_client, or use partition.kind=shards."
        )
    # One shard for each class, and the others by class size.
    spare = np.array([len(pool) - 1 for pool in pools])
    counts = 1 + _apportion(num_shards - len(pools), spare)
    shards = [s for pool, n in zip(pools, counts, strict=True) for s in np.array_split(pool, n)]
    return _draw_shards(shards, options, rng)


def _shards(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Sorts by label and cuts, as in McMahan et al. 2017. A shard may span classes."""
    ordered = np.concatenate(_by_class(split.y, rng))
    num_shards = _count_shards(len(ordered), options)
    if size := options.examples_per_class:
        return _draw_shards(_whole_shards(ordered, size), options, rng)
    return _draw_shards(np.array_split(ordered, num_shards), options, rng)


def _dirichlet(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Label skew: each class is shared out in its own Dirichlet proportions."""
    pools = _by_class(split.y, rng)
    counts = np.stack([_apportion(len(pool), _shares(options, rng)) for pool in pools])
    return _top_up(_deal(pools, counts), split.y, options.min_examples, rng)


def _quantity(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """Size skew: random examples, in Dirichlet proportions above a floor."""
    floor = max(options.min_examples, 1)
    sizes = floor + _apportion(len(split.y) - floor * options.num_clients, _shares(options, rng))
    return _cut(rng.permutation(len(split.y)), sizes)


def _natural(split: Split, options: _Options, rng: np.random.Generator) -> _Clients:
    """The data's own clients, in the order of their ids."""
    if split.client is None:
        raise InputError(
            "partition.kind=natural needs a client id for each example: "
            "client_train in an .npz, or data.client_feature for TFDS."
        )
    clients = [client for client in _group(split.client) if len(client)]
    kept = [client for client in clients if len(client) >= options.min_examples]
    if not kept:
        raise InputError(
            f"partition.min_examples={options.min_examples} leaves no client: "
            f"the largest has {max(map(len, clients))} examples."
        )
    if dropped := len(clients) - len(kept):
        logging.warning("partition.min_examples drops %d of %d clients.", dropped, len(clients))
    return kept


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
    hands = rng.choice(len(shards), shape, replace=False)
    return [np.concatenate([shards[i] for i in hand]) for hand in hands]


def _shares(options: _Options, rng: np.random.Generator) -> np.ndarray:
    if not 0 < options.alpha < math.inf:
        raise InputError(f"partition.alpha={options.alpha} must be positive and finite.")
    return rng.dirichlet(np.full(options.num_clients, options.alpha))


def _top_up(clients: _Clients, y: np.ndarray, least: int, rng: np.random.Generator) -> _Clients:
    """Moves examples to the clients below `least`, from the others by their surplus.

    The usual remedy, drawing again until no client is short, may never end at a small alpha.
    """
    sizes = np.array([len(client) for client in clients])
    needs = np.maximum(least - sizes, 0)
    if not needs.any():
        return clients
    gives = _apportion(needs.sum(), np.maximum(sizes - least, 0))
    clients = [rng.permutation(client) for client in clients]
    moved = np.concatenate([client[:n] for client, n in zip(clients, gives, strict=True)])
    pools = [moved[positions] for positions in _group(y[moved], y.max() + 1)]
    supply = np.array([len(pool) for pool in pools])
    counts = np.zeros((len(pools), len(clients)), int)
    for k in np.flatnonzero(needs):
        # A client takes its own main classes first, then the most plentiful, so the skew survives.
        wanted = np.lexsort((-supply, -np.bincount(y[clients[k]], minlength=len(pools))))
        counts[wanted, k] = np.diff(np.minimum(np.cumsum(supply[wanted]), needs[k]), prepend=0)
        supply -= counts[:, k]
    gains = _deal(pools, counts)
    return [np.concatenate([c[n:], gain]) for c, n, gain in zip(clients, gives, gains, strict=True)]


def _apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole numbers that sum to `total`, each less than 1 from its share by weight."""
    if total == 0:
        return np.zeros(len(weights), int)
    running = np.cumsum(weights)
    return np.diff(np.floor(running * total / running[-1] + 0.5).astype(int), prepend=0)


def _deal(pools: list[np.ndarray], counts: np.ndarray) -> _Clients:
    """Gives client k the next `counts[c, k]` of each pool c. A pool that runs out starts over."""
    dealt = np.concatenate([np.resize(p, n.sum()) for p, n in zip(pools, counts, strict=True)])
    num_clients = counts.shape[1]
    owner = np.concatenate([np.repeat(np.arange(num_clients), n) for n in counts])
    return [dealt[positions] for positions in _group(owner, num_clients)]


def _by_class(y: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The shuffled indices of each class that occurs."""
    return [rng.permutation(pool) for pool in _group(y) if len(pool)]


def _group(ids: np.ndarray, num_ids: int = 0) -> list[np.ndarray]:
    """The positions at which each of 0, 1, 2, ... occurs in `ids`."""
    return _cut(np.argsort(ids, kind="stable"), np.bincount(ids, minlength=num_ids))


def _cut(indices: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    return np.split(indices, np.cumsum(sizes)[:-1])
