import jax
import jax.numpy as jnp

from normfed.config import methods
from normfed.federated.attacks.base import Attack, Honest


def nan(target: str) -> Attack:
    """A broken client, which sends NaN."""

    def forge(own: jax.Array, honest: Honest) -> jax.Array:
        return jnp.full_like(own, jnp.nan)

    return Attack(update=forge, mean=forge, variance=forge).only_on(target)


methods.register("attack.kind", "nan", nan)
