"""Builds the report from workdirs, and writes its files."""

from collections.abc import Sequence

from etils import epath

from normfed.report import diagnostics, findings, formats, grouping, manifest, scores, topics
from normfed.workdir import files
from normfed.workdir.runs import Run, Workdirs, find_runs


def build(
    workdirs: Workdirs,
    out: files.PathLike,
    *,
    target: float | None = None,
    baseline: str | None = None,
) -> None:
    """Writes `report.html`, `table.csv`, `table.tex` and `figures/` in the folder `out`.

    Args:
      workdirs: runs, or folders with runs anywhere below them. The runs may still be training.
      out: the folder to write in. It may be a `gs://` path, and so may the workdirs.
      target: the score on the test set for the table's rounds to reach it; an accuracy as a
        fraction. By default it is a tenth worse than the best score.
      baseline: the method that leads are measured from, by its name in the table. By default it is
        the one that the launch named, or else the first.

    Raises:
      InputError: if a workdir holds no run, a run's file is damaged, or the runs differ in their
        headline metric.
    """
    runs = find_runs(workdirs)
    _build(runs, manifest.hash_runs(runs), files.as_path(out), target, baseline)


def update(folder: files.PathLike) -> None:
    """Builds the report on the runs in `folder`, unless the one there is complete and current."""
    root = files.as_path(folder)
    runs = find_runs(root)
    runs_hash = manifest.hash_runs(runs)
    if not manifest.is_current(root, runs_hash):
        _remove_report(root)  # It is out of date even if the build fails.
        _build(runs, runs_hash, root, target=None, baseline=None)


def format_table(
    workdirs: Workdirs, *, target: float | None = None, baseline: str | None = None
) -> str:
    """Returns the report's tables as text for a terminal. The arguments are those of `build`."""
    return formats.as_text(_table(find_runs(workdirs), target, baseline))


def format_summary(
    workdirs: Workdirs, *, target: float | None = None, baseline: str | None = None
) -> str:
    """Like `format_table`, and adds the sentences that the report opens with."""
    table = _table(find_runs(workdirs), target, baseline)
    return formats.as_summary(table, findings.find(table, _cohort_means(table)))


def _table(runs: Sequence[Run], target: float | None, baseline: str | None) -> scores.Table:
    return scores.make_table(grouping.group_seeds(runs), target, baseline)


def _cohort_means(table: scores.Table) -> dict[Run, diagnostics.CohortMeans]:
    return {run: diagnostics.cohort_means(run) for group in table.groups for run in group.runs}


def _build(
    runs: Sequence[Run],
    runs_hash: str,
    folder: epath.Path,
    target: float | None,
    baseline: str | None,
) -> None:
    table = _table(runs, target, baseline)
    means = _cohort_means(table)
    # The input has now been checked. If the build is killed from here on, no old file may remain
    # beside the new ones. The page is written after the other files, and the manifest after it.
    _remove_report(folder)
    contents = _render(table, means)
    for name, content in contents.items():
        files.write(folder / name, content)
    manifest.write(folder, runs_hash, contents)


def _render(table: scores.Table, means: dict[Run, diagnostics.CohortMeans]) -> dict[str, bytes]:
    """Returns the content of each file, by its path below the report's folder."""
    # These import matplotlib, which is slow, and which `format_table` does not need.
    from normfed.plotting.style import styled
    from normfed.report import figures, page

    contents, pictures = {}, {}
    with styled():
        for drawing in figures.draw(table, means):
            for suffix, content in drawing.sheet.render().items():
                contents[f"figures/{drawing.name}.{suffix}"] = content
            pictures[drawing.name] = page.picture(drawing)
    tables = {"table.csv": formats.as_csv(table), "table.tex": formats.as_latex(table)}
    texts = tables | {"report.html": page.render(table, means, pictures, tables)}
    return contents | {name: text.encode() for name, text in texts.items()}


def _remove_report(folder: epath.Path) -> None:
    """Deletes every file that a report can have, and none of the user's own."""
    figures = [f"figures/{name}.{kind}" for name in topics.FIGURES for kind in ("png", "pdf")]
    for name in ["report.html", manifest.FILE_NAME, "table.csv", "table.tex", *figures]:
        (folder / name).unlink(missing_ok=True)
