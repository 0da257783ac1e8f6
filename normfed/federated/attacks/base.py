"""The interface of an attack, which says what a faulty client does."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float, Shaped

from normfed.config import methods
from normfed.errors import look_up

TARGETS = ("weights", "statistics", "both")


class Honest(NamedTuple):
    """The mean and the standard deviation of one array over the cohort's honest clients."""

    mean: Float[Array, "*shape"]
    deviation: Float[Array, "*shape"]


# From an array that a faulty client would have sent, and the honest ones, what it sends instead.
Forgery = Callable[[Float[Array, "*shape"], Honest], Float[Array, "*shape"]]


class Attack(NamedTuple):
    """What the faulty clients do. Whatever is None they do honestly, so the default is no attack.

    Attributes:
      labels: changes a batch's labels before the client trains on it.
      update: forges the update of each parameter.
      mean: forges each running mean.
      variance: forges each running variance.
      reads_honest: whether a forgery depends on the honest uploads, which privacy cannot allow.
    """

    labels: Callable[[Shaped[Array, "batch ..."]], Shaped[Array, "batch ..."]] | None = None
    update: Forgery | None = None
    mean: Forgery | None = None
    variance: Forgery | None = None
    reads_honest: bool = False

    @property
    def changes_weights(self) -> bool:
        return bool(self.labels or self.update)

    @property
    def changes_statistics(self) -> bool:
        return bool(self.mean or self.variance)

    @property
    def is_active(self) -> bool:
        return self.changes_weights or self.changes_statistics

    def only_on(self, target: str) -> "Attack":
        """This attack without its forgeries of anything but the `weights` or the `statistics`."""
        confined = self._replace(mean=None, variance=None), self._replace(update=None), self
        return look_up("attack.target", target, dict(zip(TARGETS, confined, strict=True)))


def no_attack() -> Attack:
    """Every client is honest."""
    return Attack()


methods.register("attack.kind", "none", no_attack)
