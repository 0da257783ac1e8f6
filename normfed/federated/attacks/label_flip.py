from normfed.config import methods
from normfed.errors import InputError
from normfed.federated.attacks.base import Attack


def label_flip(num_classes: int, target: str) -> Attack:
    """A faulty client trains on the label `num_classes - 1 - y`, and reports that honestly."""
    if target == "statistics":
        raise InputError(
            "attack.kind=label_flip changes what a client trains on, and cannot be confined to "
            "the statistics. Leave attack.target out."
        )
    return Attack(labels=lambda y: num_classes - 1 - y)


methods.register("attack.kind", "label_flip", label_flip)
