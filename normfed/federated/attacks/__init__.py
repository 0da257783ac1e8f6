"""Simulated faults of clients. Each is one file."""

from normfed.federated.attacks.base import Attack, Honest

# The order of these imports is the order in which messages and `--list_fields` name the methods.
# isort: off
from normfed.federated.attacks.label_flip import label_flip
from normfed.federated.attacks.sign_flip import sign_flip
from normfed.federated.attacks.alie import alie
from normfed.federated.attacks.nan import nan
from normfed.federated.attacks.variance import variance
# isort: on

__all__ = ["Attack", "Honest", "alie", "label_flip", "nan", "sign_flip", "variance"]
