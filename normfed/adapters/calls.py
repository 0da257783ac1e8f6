"""One call of one layer, in a form that is the same for Linen and NNX."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax

from normfed.adapters.variables import Path, Shapes, Variables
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

    layer: Any
    path: Path
    method: Callable
    proceed: Callable
    args: tuple
    kwargs: dict[str, Any]
    get: Callable[[str], Any]
    put: Callable[[str, jax.Array], None]

    @property
    def is_main(self) -> bool:
        """Whether it is the layer's `__call__`, and not another method."""
        return self.method.__name__ == "__call__"

    @property
    def x(self) -> Any:
        """The first argument."""
        return next(iter((*self.args, self.kwargs.get("x"))))

    def unchanged(self) -> Any:
        return self.proceed(*self.args, **self.kwargs)

    @contextlib.contextmanager
    def fields(self, **values: Any) -> Iterator[None]:
        """Sets some of the layer's fields for a while."""
        before = {name: getattr(self.layer, name) for name in values}
        vars(self.layer).update(values)
        try:
            yield
        finally:
            vars(self.layer).update(before)


Interceptor = Callable[[Call], Any]  # Gives the result that the model gets from the call.


class Framework(Protocol):
    """What `linen.py` and `nnx.py` each provide."""

    def forward(
        self,
        module: Any,
        rules: Rules,
        variables: Variables,
        x: Any,
        train: bool,
        key: jax.Array,
        interceptor: Interceptor,
    ) -> tuple[Any, Variables]:
        """Returns the output, and afterwards all the variables that the call may have changed.

        `batch_stats` may have more variables than the model has, for the interceptor's own use.
        """

    def flatten(self, module: Any, variables: Any) -> Variables:
        """As in `Model`."""

    def unflatten(self, module: Any, variables: Variables | Shapes) -> dict[str, Any]:
        """As in `Model`."""

    def aliases(self, module: Any) -> dict[Path, tuple[Path, ...]]:
        """As in `Layers`."""


# `Framework.forward`, once it has its module and rules.
Forward = Callable[[Variables, Any, bool, jax.Array, Interceptor], tuple[Any, Variables]]


def is_transparent(layer: Any) -> bool:
    """Whether a module only holds the layer at its path, so that its own call is not held up."""
    return getattr(type(layer), "is_transparent", False)
