"""What the round knows of a model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import jax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Shaped

from normfed.adapters.layers import Layers
from normfed.adapters.variables import Nested, Path, Shapes, Statistics, Variables
from normfed.ops import Moments

Inputs: TypeAlias = PyTree[Shaped[Array, "batch ..."]]  # One array, or a dict of them.
Example: TypeAlias = PyTree[jax.ShapeDtypeStruct]  # The shape and type of one of its examples.
Mask = Bool[Array, "batch *time"]  # True for the real examples, or for their real steps.

# Gets a batch norm's path, the batch's moments and the running statistics. Returns the moments to
# normalize with, and the new running statistics. The count of the running statistics that it gets
# is 1, and goes up by one with each further call of the same layer on the same batch.
Chooser = Callable[[Path, Moments, Moments], tuple[Moments, Moments]]


class Output(NamedTuple):
    """What one call of the model gives.

    Attributes:
      logits: the model's output.
      batch_stats: that collection after the call.
      inputs: if recorded, the moments of each batch norm's input.
      outputs: if recorded, the per-channel moments of each weight layer's and norm's output.
    """

    logits: Float[Array, "batch ..."]
    batch_stats: Variables
    inputs: Statistics
    outputs: Statistics


class Model(Protocol):
    """A model of any framework, as a function of flat variables. `adapt` makes one."""

    @property
    def layers(self) -> Layers:
        """Its layers by role."""

    @property
    def example(self) -> Example:
        """The shape and type of one input, or a dict of them."""

    @property
    def shapes(self) -> Shapes:
        """The shapes and types of its variables."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one example's output."""

    def apply(
        self,
        variables: Variables,
        x: Inputs,
        mask: Mask,
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        choose: Chooser | None = None,
        axis_name: tuple[str, ...] | None = None,
        record: bool = False,
    ) -> Output:
        """Calls the model on a padded batch, whose real examples are those under `mask`.

        For padded sequences, the mask has the shape (batch, time).

        `choose` decides what each batch norm normalizes with, and its new running statistics.
        Without it, the model's mode decides and they stay as they are. The batch's moments also
        span the mapped axes in `axis_name`. With `record`, the output holds the layers' moments.
        """

    def flatten(self, variables: PyTree[Array]) -> Variables:
        """The flat form of variables in the framework's own tree, or in a tree by collection."""

    def unflatten(self, variables: Variables | Shapes) -> Nested:
        """The variables in the framework's own tree."""
