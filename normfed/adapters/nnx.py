"""The adapter for NNX models.

NNX has no interceptors. So each pass runs on a copy of the model, in which every layer belongs to a
subclass of its own class that hands its calls over. The flat variables have the keys that they
would have in Linen: a `Param` is in "params", a `BatchStat` in "batch_stats", and any other
variable in "constants".
"""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jaxtyping import Array, PyTree

from normfed.adapters import kinds, linen, seals
from normfed.adapters.base import Inputs
from normfed.adapters.calls import Call, Interceptor, is_transparent
from normfed.adapters.modes import Mode
from normfed.adapters.selection import is_inside
from normfed.adapters.variables import LEARNED, Nested, Path, Shapes, Variables
from normfed.config.rules import Rules

_COLLECTIONS = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.Variable: "constants"}
_NOT_KEPT = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)
_SET_BY_NNX = ("deterministic", "use_running_average")
_HOOK = "normfed_hook"


def forward(
    module: nnx.Module,
    rules: Rules,
    variables: Variables,
    x: Inputs,
    train: bool,
    key: jax.Array,
    interceptor: Interceptor,
) -> tuple[Array, Variables]:
    mode = Mode(train, key, rules)
    copy = _in_mode(module, mode)
    nodes = {as_path(path): node for path, node in nnx.iter_graph(copy, graph=True)}
    for name, value in variables.items():
        if name[1:] in nodes:
            nnx.update(nodes[name[1:]], value)
        elif name[0] == "batch_stats" and name[1:-1] in nodes:
            setattr(nodes[name[1:-1]], name[-1], nnx.BatchStat(value))

    arguments = mode.arguments(copy)
    mode.is_argument, interceptor = bool(arguments), mode.before(interceptor)
    streams = [node for node in nodes.values() if isinstance(node, nnx.RngStream)]
    for number, stream in enumerate(streams, 1):
        keys = jax.random.split(jax.random.fold_in(key, number), stream.key.shape)
        nnx.update(stream, {"key": keys, "count": jnp.zeros_like(stream.count[...])})

    places: list[Path] = []
    for path, node in nodes.items():
        if isinstance(node, nnx.Module) and callable(node):
            node.__class__ = _with_hooks(type(node))
            vars(node)[_HOOK] = _Hook(path, interceptor, places)
    # A Linen layer inside the model, such as a norm of `model.norm`, is at its holder's place.
    with linen.intercepting(interceptor, lambda: places[-1]):
        output = copy(x, **arguments)
    # NNX's weight norms overwrite the kernel with the normalized one. The raw one is what trains.
    wrappers = [path for path, node in nodes.items() if kinds.normalizes_weights(node)]
    raw = {k: v for k, v in variables.items() if k[0] == "params" and is_inside(k[1:], wrappers)}
    return output, {name: value for name, value in _variables(copy) if name in variables} | raw


def flatten(module: nnx.Module, variables: PyTree[Array]) -> Variables:
    """Takes a module, its `nnx.State`, that state as a pure dict, or a tree by collection."""
    if isinstance(variables, nnx.Module):
        return dict(_variables(variables))
    keys = {key[1:]: key for key, _ in _variables(module)}
    known = {as_path(path) for path, _ in nnx.iter_graph(module, graph=True)}
    flat = {}
    for parts, value in _leaves(variables):
        path, name = as_path(parts), tuple(map(str, parts))  # A file has indices as text.
        if key := keys.get(path) or keys.get(name):
            flat[key] = value
        # The others, such as random keys, are not kept.
        elif not {path, name} & known and not seals.is_seal(path):
            flat[name if name[0] in _COLLECTIONS.values() else ("params", *name)] = value
    return flat


def unflatten(module: nnx.Module, variables: Variables | Shapes) -> Nested:
    """The pure dict that `nnx.update` takes. A policy's values stay under their own key."""
    by_path = {
        tuple(map(_as_nnx_key, key if key[0] == LEARNED else key[1:])): value
        for key, value in variables.items()
    }
    return traverse_util.unflatten_dict(by_path | seals.entries(module))


def aliases(module: nnx.Module) -> dict[Path, tuple[Path, ...]]:
    """The further paths of each variable that is shared, by itself or within a shared layer."""
    groups = [[as_path(path) for path in group] for group in nnx.find_duplicates(module)]
    found = {}
    for key, _ in _variables(module):
        paths = [key[1:]]
        for first, *others in sorted(groups, key=lambda group: -len(group[0])):
            inside = [path[len(first) :] for path in paths if path[: len(first)] == first]
            # A layer's reference to its own parent gives no new name to anything.
            paths += [(*o, *rest) for o in others if o[: len(first)] != first for rest in inside]
        if paths[1:]:
            found[key[1:]] = tuple(paths[1:])
    return found


def for_evaluation(module: nnx.Module, rules: Rules, variables: PyTree[Array]) -> nnx.Module:
    """A copy of the module that holds these variables, in evaluation mode."""
    copy = _in_mode(module, Mode(False, jax.random.key(0), rules))
    given = flatten(module, variables)
    own = {key: jnp.array(given[key]) for key, _ in _variables(module) if key in given}
    nnx.update(copy, unflatten(module, own))
    return copy


def with_text_keys(tree: Mapping) -> Nested:
    """A pure dict as a file can hold it: each index as text, apart from any name like it."""
    flat = traverse_util.flatten_dict(tree)
    return traverse_util.unflatten_dict({as_path(key): value for key, value in flat.items()})


def with_index_keys(tree: Mapping[str, PyTree[Array]]) -> dict:
    """The inverse of `with_text_keys`. Its arrays are JAX's, which a layer can assign to."""
    by_path = {tuple(_as_nnx_key(str(part)) for part in key): x for key, x in _leaves(tree)}
    return traverse_util.unflatten_dict({key: jnp.asarray(x) for key, x in by_path.items()})


def as_path(parts: tuple) -> Path:
    """An index becomes text. A name that looks like an index is quoted, to tell them apart."""
    return tuple(repr(part) if str(part).isdecimal() else str(part) for part in parts)


def _as_nnx_key(part: str) -> str | int | tuple:
    if part.startswith("('"):  # `nnx.SpectralNorm` keeps its variables under tuples.
        return ast.literal_eval(part)
    bare = part.strip("'")
    return int(part) if part.isdecimal() else bare if bare.isdecimal() else part


def _in_mode(module: nnx.Module, mode: Mode) -> nnx.Module:
    """A copy after `train()` or `eval()`, which know only two of the mode's names."""
    copy = nnx.clone(module, graph=True)
    (type(copy).train if mode.train else type(copy).eval)(copy)
    for _, layer in nnx.iter_modules(copy, graph=True):
        others = mode.attributes(layer).items()
        vars(layer).update({k: v for k, v in others if k not in _SET_BY_NNX})
    return copy


def _variables(module: nnx.Module) -> Iterator[tuple[Path, PyTree[Array]]]:
    for path, node in nnx.iter_graph(module, graph=True):
        if isinstance(node, nnx.Variable) and not isinstance(node, _NOT_KEPT):
            value = node.get_raw_value()
            if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct | int | float):
                collection = next(v for k, v in _COLLECTIONS.items() if isinstance(node, k))
                is_number = isinstance(value, int | float)
                yield (collection, *as_path(path)), jnp.asarray(value) if is_number else value


def _leaves(tree: PyTree[Array], path: tuple = ()) -> Iterator[tuple[tuple, Array]]:
    if isinstance(tree, Mapping | tuple | list):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(child, (*path, key))
    else:
        yield path, tree.get_raw_value() if isinstance(tree, nnx.Variable) else tree


@dataclasses.dataclass(frozen=True, eq=False)
class _Hook:
    """A static attribute of a layer, which goes with it into transforms such as `nnx.scan`.

    It equals no other, so `nnx.jit` traces its function again in every pass.
    """

    path: Path
    interceptor: Interceptor
    places: list[Path]  # The paths of the layers whose calls are under way.

    def __call__(
        self, layer: nnx.Module, method: Callable, proceed: Callable, args: tuple, kwargs: dict
    ) -> PyTree[Array]:
        def get(name: str) -> jax.Array | None:
            variable = getattr(layer, name, None)
            return variable.get_raw_value() if isinstance(variable, nnx.Variable) else None

        def put(name: str, value: jax.Array) -> None:
            getattr(layer, name).set_value(value)

        self.places.append(self.path)
        try:
            call = Call(layer, self.path, method, proceed, args, kwargs, get, put)
            return call.unchanged() if is_transparent(layer) else self.interceptor(call)
        finally:
            self.places.pop()


@functools.lru_cache(maxsize=1024)
def _with_hooks(cls: type) -> type:
    """A subclass that hands its calls to the hook.

    If `cls` overrides the call of a layer that the adapter knows, then that layer's own subclass
    comes next in the order of bases, and so gets the call to `super()`.
    """

    def hooked(name: str) -> Callable:
        @functools.wraps(getattr(cls, name))
        def method(layer: nnx.Module, *args: object, **kwargs: object) -> object:
            proceed = getattr(super(subclass, layer), name)
            if _HOOK not in vars(layer):
                return proceed(*args, **kwargs)
            original = inspect.unwrap(getattr(cls, name))
            return vars(layer)[_HOOK](layer, original, proceed, args, kwargs)

        return method

    known = next((each for each in cls.__mro__ if kinds.is_known(vars(each).get("__call__"))), cls)
    bases = (cls,) if known.__call__ is cls.__call__ else (cls, _with_hooks(known))
    methods = {name: hooked(name) for name in ("__call__", "attend") if hasattr(cls, name)}
    is_pytree = getattr(cls, "_pytree__is_pytree", True)
    subclass: Any = type(cls)(cls.__name__, bases, methods, pytree=is_pytree)
    return subclass
