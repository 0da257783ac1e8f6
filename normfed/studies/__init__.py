"""Small experiments on why normalization helps or fails. See `docs/studies.md`."""

from normfed.studies.runner import run

__all__ = ["run"]
