from normfed.config import methods
from normfed.errors import InputError
from normfed.federated.attacks.base import Attack


def variance(target: str, variance_factor: float = 1000.0) -> Attack:
    """A faulty client sends honest weights, and running variances that are far off.

    Args:
      target: `statistics` or `both`, which are the same here.
      variance_factor: what the attack variance multiplies the variances by; it may be negative.
    """
    if target == "weights":
        raise InputError("attack.kind=variance forges only statistics. Leave attack.target out.")
    return Attack(variance=lambda own, honest: variance_factor * own)


methods.register("attack.kind", "variance", variance)
