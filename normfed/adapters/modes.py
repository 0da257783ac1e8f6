"""Puts a model in training or in evaluation, however it learns which of them it is in.

Flax has no one way to say so. A model may take an argument, read an attribute, or see whether it
was given a random key. All of these are set here. In evaluation the mode is also imposed on every
layer, which covers the ways that nobody has thought of.

A model may learn its mode in any of these ways:

- An argument or attribute named `train`, `training`, `is_training`, `is_train`, `update_stats`,
  `deterministic`, `use_running_average`, `inference` or `is_eval` is set.
- Linen's `is_mutable_collection` and `has_rng` are true in training only.
- An optional argument `rngs`, `rng` or `key` is passed in training only, and a required one always.
  In NNX it is an `nnx.Rngs`, or one key if it is annotated as an array.
- With none of these, as in `nn.Sequential`, each layer that needs a mode is given it.

In evaluation dropout is off, and no prediction depends on the other examples. The exceptions, whose
scores the report marks, are a norm with `mixes_examples = True`, and a batch norm to which a model
with a mode argument passes `use_running_average=False`.
"""

import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
from flax import nnx
from jaxtyping import Array, PyTree

from normfed.adapters.calls import Call, Interceptor
from normfed.config.rules import Rules

# The names of an argument or attribute that holds the mode, each with its value in training.
_USUAL_NAMES = {
    **dict.fromkeys(["train", "training", "is_training"], True),
    **dict.fromkeys(["deterministic", "use_running_average"], False),
}
MODE_NAMES = {
    **_USUAL_NAMES,
    **dict.fromkeys(["is_train", "update_stats"], True),
    **dict.fromkeys(["inference", "is_eval"], False),
}
_KEY_NAME = re.compile(r"(.*_)?(p?rngs?|key)")
_ABSENT = object()


@dataclasses.dataclass
class Mode:
    """The mode of one pass through a model.

    Attributes:
      train: whether it is training.
      key: the source of the random keys that the model takes as arguments.
      rules: without `adapter_follows_model`, only the usual arguments of the model itself are set.
      is_argument: whether the model is told its mode by an argument. If it then asks a batch norm
        for the batch's moments in evaluation, it means that.
    """

    train: bool
    key: jax.Array
    rules: Rules
    is_argument: bool = False
    _callers: list[object] = dataclasses.field(default_factory=list)
    _keys_given: int = 0

    @property
    def values(self) -> dict[str, bool]:
        """The value that each name of the mode has in this one."""
        names = MODE_NAMES if self.rules.adapter_follows_model else _USUAL_NAMES
        return {name: self.train == in_training for name, in_training in names.items()}

    def arguments(self, module: nn.Module | nnx.Module) -> dict[str, bool]:
        """The mode, under each of its names that the module's call takes."""
        takes = inspect.signature(module.__call__).parameters
        return {name: value for name, value in self.values.items() if name in takes}

    def attributes(self, module: object, kind: type | types.UnionType = bool) -> dict[str, bool]:
        """The mode, under each of its names that is an attribute of the module, of this type."""
        if not self.rules.adapter_follows_model:
            return {}
        return {k: v for k, v in self.values.items() if isinstance(_attribute(module, k), kind)}

    def before(self, interceptor: Interceptor) -> Interceptor:
        """An interceptor that completes each call, and then hands it on."""

        def intercept(call: Call) -> PyTree[Array]:
            arguments, fields = self._keys(call), {}
            if self.rules.adapter_follows_model:
                arguments |= self._missing(call)
                is_meant = self.is_argument and isinstance(call.layer, nn.BatchNorm | nnx.BatchNorm)
                if not self.train and not is_meant:
                    given = _given(call)
                    arguments |= {k: v for k, v in self.values.items() if given.get(k) is (not v)}
                    fields = self.attributes(call.layer)
            self._callers.append(call.layer)
            try:
                with call.fields(**fields):
                    return interceptor(_with_arguments(call, arguments))
            finally:
                self._callers.pop()

        return intercept

    @property
    def _is_in_sequential(self) -> bool:
        """A `Sequential` cannot pass the mode on to its layers."""
        return any(isinstance(c, nn.Sequential | nnx.Sequential) for c in self._callers[-1:])

    def _missing(self, call: Call) -> dict[str, bool]:
        """The mode, for a layer that nobody has told it."""
        given, parameters, missing = _given(call), _parameters(call.method), {}
        for name in self.values.keys() & parameters.keys():
            attribute, default = _attribute(call.layer, name), parameters[name].default
            if given.get(name) is None and not isinstance(attribute, bool):
                needs_it = default is inspect.Parameter.empty or default is attribute is None
                is_wrong = default is not self.values[name]
                if needs_it or (is_wrong and (self._is_in_sequential or not self.train)):
                    missing[name] = self.values[name]
        return missing

    def _keys(self, call: Call) -> dict[str, object]:
        """The random keys that the model takes, or that a layer of a `Sequential` needs."""
        is_model, follows = not self._callers, self.rules.adapter_follows_model
        if not call.is_main or not (is_model or (follows and self._is_in_sequential)):
            return {}
        given = _given(call)
        keys: dict[str, object] = {}
        for name, parameter in list(_parameters(call.method).items())[1:]:
            takes_streams = isinstance(call.layer, nnx.Module) and name == "rngs"
            if not (is_key(name) if follows else takes_streams):
                continue
            annotation = str(parameter.annotation) if follows else ""
            if re.search("Rngs|RngStream|Array|Key", annotation):
                takes_streams = "Rngs" in annotation or "RngStream" in annotation
            if name in given:
                if isinstance(streams := given[name], nnx.Rngs) and not takes_streams:
                    keys[name] = streams()
            # A model that can do without a key may take one as the sign of training.
            elif parameter.default is parameter.empty or (is_model and (self.train or not follows)):
                key = jax.random.fold_in(self.key, self._keys_given)
                self._keys_given += 1
                if "RngStream" in annotation and "Rngs" not in annotation:
                    keys[name] = nnx.Rngs(key).default
                else:
                    keys[name] = nnx.Rngs(key) if takes_streams else key
        return keys


def is_key(name: str) -> bool:
    """Whether an argument of this name is a random key, or NNX's streams of them."""
    return bool(_KEY_NAME.fullmatch(name))


def _attribute(module: object, name: str) -> object:
    return inspect.getattr_static(module, name, _ABSENT)


@functools.lru_cache(maxsize=1024)
def _parameters(method: Callable) -> Mapping[str, inspect.Parameter]:
    """Those after `self`."""
    return dict(list(inspect.signature(method).parameters.items())[1:])


def _positions(call: Call) -> list[str]:
    """The names of the arguments that the call gives by position."""
    named = [n for n, p in _parameters(call.method).items() if p.kind < p.VAR_POSITIONAL]
    return named[: len(call.args)]


def _given(call: Call) -> dict[str, object]:
    return dict(zip(_positions(call), call.args, strict=False)) | call.kwargs


def _with_arguments(call: Call, arguments: Mapping[str, object]) -> Call:
    names = _positions(call)
    args = [arguments.get(name, value) for name, value in zip(names, call.args, strict=False)]
    kwargs = call.kwargs | {name: value for name, value in arguments.items() if name not in names}
    return dataclasses.replace(call, args=(*args, *call.args[len(names) :]), kwargs=kwargs)
