import jax

from normfed.config import methods
from normfed.federated.attacks.base import Attack, Honest

_DEVIATIONS = 1.5


def alie(target: str) -> Attack:
    """A Little Is Enough (Baruch et al. 2019): the honest mean plus 1.5 standard deviations.

    Each value is plausible by itself, so that a robust rule takes it for an honest one.
    """

    def forge(own: jax.Array, honest: Honest) -> jax.Array:
        return honest.mean + _DEVIATIONS * honest.deviation

    return Attack(update=forge, mean=forge, reads_honest=True).only_on(target)


methods.register("attack.kind", "alie", alie)
