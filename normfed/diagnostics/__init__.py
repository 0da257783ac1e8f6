"""Measurements of a round, as pure functions. `docs/diagnostics.md` defines each."""

from normfed.diagnostics.shift import covariate_shift, statistics_gap
from normfed.diagnostics.weights import share, step_terms, weight_norms

__all__ = ["covariate_shift", "share", "statistics_gap", "step_terms", "weight_norms"]
