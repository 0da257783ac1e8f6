"""The command line: `python launch.py` in a clone, `normfed` once installed."""

from normfed.cli.main import run

__all__ = ["run"]
