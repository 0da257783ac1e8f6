import jax

from normfed.config import methods
from normfed.federated.attacks.base import Attack, Honest


def sign_flip(target: str) -> Attack:
    """A faulty client sends minus the honest mean of the updates, or of the running means."""

    def forge(own: jax.Array, honest: Honest) -> jax.Array:
        return -honest.mean

    return Attack(update=forge, mean=forge, reads_honest=True).only_on(target)


methods.register("attack.kind", "sign_flip", sign_flip)
