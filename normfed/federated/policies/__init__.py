"""Ways to handle batch norm's statistics. `docs/policies.md` compares them."""

from collections.abc import Callable

from normfed.federated.policies.average import average
from normfed.federated.policies.base import Cohort, Policy, Step
from normfed.federated.policies.fedbn import fedbn
from normfed.federated.policies.freeze import freeze
from normfed.federated.policies.hybrid import hybrid
from normfed.federated.policies.local import local
from normfed.federated.policies.pooled import pooled
from normfed.federated.policies.recompute import recompute
from normfed.federated.policies.shared import shared
from normfed.federated.policies.sync import sync

__all__ = [
    "POLICIES",
    "Cohort",
    "Policy",
    "Step",
    "average",
    "fedbn",
    "freeze",
    "hybrid",
    "local",
    "pooled",
    "recompute",
    "shared",
    "sync",
]

# The values of `statistics.policy`. An argument is filled from the `statistics` field of its name.
POLICIES: dict[str, Callable[..., Policy]] = {
    "average": average,
    "pooled": pooled,
    "local": local,
    "fedbn": fedbn,
    "recompute": recompute,
    "freeze": freeze,
    "sync": sync,
    "shared": shared,
    "hybrid": hybrid,
}
