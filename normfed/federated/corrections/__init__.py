"""Corrections that hold a client's gradient closer to the global objective. Each is one file."""

from normfed.federated.corrections.base import Correction, Drift
from normfed.federated.corrections.fedprox import fedprox
from normfed.federated.corrections.scaffold import scaffold

__all__ = ["Correction", "Drift", "fedprox", "scaffold"]
