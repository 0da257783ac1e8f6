"""One call of one layer, in a form that is the same for Linen and NNX."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import jax
from jaxtyping import Array, PyTree

from normfed.adapters.base import Inputs
from normfed.adapters.variables import Nested, Path, Shapes, Variables
from normfed.config.rules import Rules


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that has been held up on its way to a layer.

    Attributes:
      layer: the module. It is a copy for this pass, and never the user's own object.
      path: its place in the model.
      method: the function that is called, as its class defines it.
      proceed: makes the call, with any arguments.
      args: the model's positional arguments.
      kwargs: its keyword arguments.
      get: gives one of the layer's `batch_stats` by name, or None if it has none to set.
      put: sets one that it has.
    """

    layer: Any  # Which attributes it has depends on its kind, which `kinds.py` tells.
    path: Path
    method: Callable
    proceed: Callable
    args: tuple
    kwargs: dict[str, Any]
    get: Callable[[str], PyTree[Array]]
    put: Callable[[str, jax.Array], None]

    @property
    def is_main(self) -> bool:
        """Whether it is the layer's `__call__`, and not another method."""
        return self.method.__name__ == "__call__"

    @property
    def x(self) -> PyTree[Array]:
        """The first argument."""
        return next(iter((*self.args, self.kwargs.get("x"))))

    def unchanged(self) -> PyTree[Array]:
        return self.proceed(*self.args, **self.kwargs)

    @contextlib.contextmanager
    def fields(self, **values: object) -> Iterator[None]:
        """Sets some of the layer's fields for a while."""
        before = {name: getattr(self.layer, name) for name in values}
        vars(self.layer).update(values)
        try:
            yield
        finally:
            vars(self.layer).update(before)


Interceptor = Callable[[Call], PyTree[Array]]  # Gives what the model gets from the call.
# Gets each call, and the interceptor that would have got it.
Around = Callable[[Interceptor, Call], PyTree[Array]]
_Module = TypeVar("_Module", contravariant=True)


class Framework(Protocol[_Module]):
    """What `linen.py` and `nnx.py` each provide."""

    def forward(
        self,
        module: _Module,
        rules: Rules,
        variables: Variables,
        x: Inputs,
        train: bool,
        key: jax.Array,
        interceptor: Interceptor,
    ) -> tuple[Array, Variables]:
        """Returns the output, and afterwards all the variables that the call may have changed.

        `batch_stats` may have more variables than the model has, for the interceptor's own use.
        """

    def flatten(self, module: _Module, variables: PyTree[Array]) -> Variables:
        """As in `Model`."""

    def unflatten(self, module: _Module, variables: Variables | Shapes) -> Nested:
        """As in `Model`."""

    def aliases(self, module: _Module) -> dict[Path, tuple[Path, ...]]:
        """As in `Layers`."""


# `Framework.forward`, once it has its module and rules.
Forward = Callable[[Variables, Inputs, bool, jax.Array, Interceptor], tuple[Array, Variables]]


def is_transparent(layer: object) -> bool:
    """Whether a module only holds the layer at its path, so that its own call is not held up."""
    return getattr(type(layer), "is_transparent", False)
