"""The choices that define federated training."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from normfed.adapters.base import Inputs, Mask
from normfed.adapters.selection import Selection
from normfed.errors import InputError
from normfed.federated.aggregators import Aggregator, mean
from normfed.federated.attacks import Attack
from normfed.federated.corrections import Correction
from normfed.federated.policies import Policy, average
from normfed.federated.transforms import Transform, identity
from normfed.tasks.base import Labels, Outputs, PerExample


class ConflictError(InputError):
    """Two parts of an algorithm that cannot be combined. `parts` has their names in `Algorithm`."""

    def __init__(self, message: str, *parts: str) -> None:
        super().__init__(message)
        self.parts = parts


class Context(NamedTuple):
    """What `Algorithm.transform` knows about the batch that it gets.

    Attributes:
      train: whether the batch is trained on; a Python bool.
      seed: the run's seed.
      client: the id of the batch's owner, or -1 for data that belongs to no client.
      key: a random key for this batch.
    """

    train: bool
    seed: UInt32[Array, ""]
    client: Int[Array, ""]
    key: PRNGKeyArray


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """The independent choices of federated training. The defaults are FedAvg.

    Both optimizers work on the tree of Flax's `variables["params"]`, so optax's masks and labels
    apply as they do in a plain training loop.

    Attributes:
      learning_rate: the clients' rate, as a number or a function of the number of finished rounds.
      client_optimizer: makes an optimizer from a learning rate. It starts afresh every round.
      server_optimizer: gets minus the aggregated update as its gradient.
      policy: handles batch norm's statistics, which pass through neither optimizer.
      correction: changes each local gradient.
      loss: gives one value for each example, from the model's output and the labels. If examples
        count unequally, as rows with different numbers of tokens do, it gives two such arrays:
        each example's summed loss, and its weight.
      transform: turns a batch of stored examples into the model's input, on the device.
      upload_transform: changes what a client uploads, before it leaves the client.
      aggregator: combines the clients' uploads on the server.
      valid: for padded sequences, gives from the labels a mask of shape (batch, time) that is true
        for the real positions. The others stay out of the norms' statistics and the diagnostics.
      trainable: the parameters that train; by default all. A comma-separated list of `norms`,
        `head` and patterns of paths, such as `conv8_*`. The others never change.
      private: likewise, the layers that each client keeps, besides what the policy has it keep.
      failure_rate: the chance that a sampled client sends nothing, and keeps its old state.
      average_decay: if given, the server also keeps a moving average of the global model, of which
        each round keeps this share. Training never sees it; see `Federation.averaged_variables`.
      attack: what the faulty clients do.
      faulty_fraction: the share of all clients that are faulty, if there is an attack.
      local: whether every client trains alone. Each keeps its whole model, and nothing is sent.
    """

    learning_rate: float | Callable[[Int[Array, ""]], ArrayLike]
    client_optimizer: Callable[[Float[Array, ""]], optax.GradientTransformation] = optax.sgd
    server_optimizer: optax.GradientTransformation = optax.sgd(1.0)  # noqa: RUF009
    policy: Policy = average()  # noqa: RUF009
    correction: Correction = Correction()  # noqa: RUF009
    loss: Callable[[Outputs, Labels], PerExample | tuple[PerExample, PerExample]] = (
        optax.softmax_cross_entropy_with_integer_labels
    )
    transform: Callable[[Inputs, Context], Inputs] = lambda x, context: x
    upload_transform: Transform = identity()  # noqa: RUF009
    aggregator: Aggregator = mean()  # noqa: RUF009
    valid: Callable[[Labels], Bool[Array, "batch time"]] | None = None
    trainable: Selection = ()
    private: Selection = ()
    failure_rate: float = 0.0
    average_decay: float | None = None
    attack: Attack = Attack()  # noqa: RUF009
    faulty_fraction: float = 0.1
    local: bool = False

    @property
    def stacks_uploads(self) -> bool:
        """Whether a round holds every client's update at once, and not only their sum."""
        return self.aggregator.needs_every_upload or self.attack.changes_weights

    @property
    def guards_statistics(self) -> bool:
        """Whether statistics may reach the server only in the uploads."""
        by_aggregator = self.aggregator.needs_all_statistics or self.aggregator.is_private
        return by_aggregator or self.upload_transform.needs_all_statistics

    def real_positions(self, mask: Bool[Array, " batch"], y: Labels) -> Mask:
        """The mask for the model, from the mask of a batch's real examples and its labels."""
        return mask if self.valid is None else mask[:, None] & self.valid(y)

    def total_loss(
        self, output: Outputs, y: Labels, mask: Bool[Array, " batch"]
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The summed loss and the summed weight of the examples under `mask`."""
        given = self.loss(output, y)
        losses, weights = given if isinstance(given, tuple) else (given, jnp.ones(mask.shape))
        for each in (losses, weights):
            if each.shape != mask.shape:
                raise ValueError(f"loss must give one value an example, not shape {each.shape}.")
        return jnp.where(mask, losses, 0).sum(), jnp.where(mask, weights, 0).sum()


class Tunable(NamedTuple):
    """An algorithm whose numbers are arguments of the compiled round, and not constants in it.

    Attributes:
      make: gives the algorithm for some numbers, which may be traced. They must not decide a shape.
      numbers: their present values, by name.
    """

    make: Callable[[Mapping[str, float | Float[Array, ""]]], Algorithm]
    numbers: Mapping[str, float]
