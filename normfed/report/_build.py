"""From workdirs to the report's files."""

from normfed.report import _cells, _diagnostics, _files, _formats, _runs, _scores


def build(workdirs: _runs.Workdirs, out: _files.PathLike, *, target: float | None = None) -> None:
    """Writes `report.html`, `table.csv`, `table.tex` and `figures/` in the folder `out`.

    Args:
      workdirs: runs, or folders with runs anywhere below them. The runs may still be training.
      out: the folder to write in; may be a `gs://` path, as may the workdirs.
      target: the test accuracy, as a fraction, that rounds are counted to. By default nine tenths
        of the best score.

    Raises:
      InputError: if a workdir holds no run, or a run's file is damaged.
    """
    from normfed.report import _figures, _page, _style  # matplotlib is slow to import

    runs, folder = _runs.find_runs(workdirs), _files.as_path(out)
    table = _scores.tabulate(_cells.group(runs), target)
    summaries = {run: _diagnostics.summarize(run) for run in runs}

    pictures = {}
    with _style.styled():
        for drawing in _figures.draw(table, summaries):
            drawing.sheet.save(folder / "figures", drawing.name)
            pictures[drawing.name] = _page.picture(drawing)
    for name in set(_figures.NAMES) - set(pictures):  # left by an earlier report on other runs
        for suffix in ("png", "pdf"):
            (folder / "figures" / f"{name}.{suffix}").unlink(missing_ok=True)

    tables = {"table.csv": _formats.as_csv(table), "table.tex": _formats.as_latex(table)}
    for name, content in tables.items():
        _files.write(folder / name, content)
    _files.write(folder / "report.html", _page.render(table, summaries, pictures, tables))


def format_table(workdirs: _runs.Workdirs, *, target: float | None = None) -> str:
    """The report's table as text for a terminal. The arguments are those of `build`."""
    return _formats.as_text(_scores.tabulate(_cells.group(_runs.find_runs(workdirs)), target))
