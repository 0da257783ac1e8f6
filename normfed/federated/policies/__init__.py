"""Ways to handle batch norm's statistics. Each is one file; `docs/policies.md` compares them."""

from normfed.adapters.variables import LEARNED
from normfed.federated.policies.base import (
    Cohort,
    Descent,
    Policy,
    Step,
    mix,
    use_batch,
    weighted_means,
    where,
)

# The order of these imports is the order in which messages and `--list_fields` name the policies.
# isort: off
from normfed.federated.policies.average import average
from normfed.federated.policies.pooled import pooled
from normfed.federated.policies.local import local
from normfed.federated.policies.fedbn import fedbn
from normfed.federated.policies.recompute import recompute
from normfed.federated.policies.freeze import freeze
from normfed.federated.policies.sync import sync
from normfed.federated.policies.shared import shared
from normfed.federated.policies.hybrid import hybrid
from normfed.federated.policies.hbn import hbn
# isort: on

__all__ = [
    "LEARNED",
    "Cohort",
    "Descent",
    "Policy",
    "Step",
    "average",
    "fedbn",
    "freeze",
    "hbn",
    "hybrid",
    "local",
    "mix",
    "pooled",
    "recompute",
    "shared",
    "sync",
    "use_batch",
    "weighted_means",
    "where",
]
