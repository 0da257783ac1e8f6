"""Tables and figures from the files of any runs, finished or not. See `docs/report.md`."""

from normfed.report._build import build, format_table
from normfed.report._runs import load_diagnostics, load_metrics

__all__ = ["build", "format_table", "load_diagnostics", "load_metrics"]
