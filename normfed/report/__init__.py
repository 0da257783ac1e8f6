"""Tables and figures from the files of any runs, finished or not. See `docs/report.md`."""

from normfed.report.loading import load_clients, load_diagnostics, load_metrics
from normfed.report.writer import build, format_summary, format_table

__all__ = [
    "build",
    "format_summary",
    "format_table",
    "load_clients",
    "load_diagnostics",
    "load_metrics",
]
