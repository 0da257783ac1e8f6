"""A report that is out of date or incomplete never passes for the result."""

import json
import os
import shutil

import pandas as pd
import pytest

from normfed import report
from normfed.errors import InputError
from normfed.plotting.sheet import Sheet
from normfed.report import writer
from normfed.workdir import files
from tests.report.workdirs import write_diagnostics, write_run

REPORT = ["figures/accuracy.png", "figures/accuracy.pdf", "table.csv", "table.tex", "report.html"]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    write_run(root / "a", [0.2])
    write_run(root / "b", [0.4], {"seed": 1})
    writer.update(root)
    return root


@pytest.fixture
def sweep(built, tmp_path, monkeypatch):
    """A copy of a sweep with a current report. Further figures are not rendered, to save time."""
    monkeypatch.setattr(Sheet, "render", lambda _: {"png": b"new", "pdf": b"new"})
    monkeypatch.setattr(Sheet, "panel_images", lambda _: [])
    return shutil.copytree(built, tmp_path / "sweep")


def rebuilds(folder):
    """Calls `update`, and returns whether it wrote or deleted any file."""

    def times():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}

    for path in times():
        os.utime(path, (0, 0))
    before = times()
    writer.update(folder)
    return times() != before


def accuracy(folder):
    return pd.read_csv(folder / "table.csv").accuracy.item()


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_a_current_report_is_left_alone_also_in_a_copy_of_the_folder(sweep):
    assert not rebuilds(sweep)
    assert accuracy(sweep) == pytest.approx(0.3)


def test_a_report_with_the_users_own_target_is_current(sweep):
    report.build(sweep, sweep, target=0.1)
    assert not rebuilds(sweep)


def test_a_folder_that_is_itself_a_run(sweep):
    assert rebuilds(sweep / "a") and not rebuilds(sweep / "a")
    assert not rebuilds(sweep)


CHANGES = {
    "added seed": (lambda f: write_run(f / "c", [0.9], {"seed": 2}), 0.5),
    "removed seed": (lambda f: shutil.rmtree(f / "a"), 0.4),
    "renamed run": (lambda f: (f / "a").rename(f / "c"), 0.3),
    "metrics of equal length": (lambda f: replace_in(f / "a/metrics.jsonl", "0.2", "0.8"), 0.6),
    "status": (lambda f: replace_in(f / "a/status.json", "finished", "unfinished"), 0.4),
    "config": (lambda f: replace_in(f / "a/config.json", '"seed": 0', '"seed": 7'), 0.3),
    "diagnostics": (lambda f: write_diagnostics(f / "a", [{"round": 1, "layer": "x"}]), 0.3),
    "partition": (
        lambda f: (f / "a/partition.json").write_text(
            json.dumps({"class_names": ["x"], "class_counts": [[1]]})
        ),
        0.3,
    ),
    "lost page": (lambda f: (f / "report.html").unlink(), 0.3),
    "lost figure": (lambda f: (f / "figures/accuracy.pdf").unlink(), 0.3),
    "cut table": (lambda f: (f / "table.csv").write_text("norm"), 0.3),
    "report of the released version": (lambda f: (f / ".report.json").unlink(), 0.3),
    "cut manifest": (lambda f: (f / ".report.json").write_text("{"), 0.3),
    "report on other runs": (lambda f: report.build(f / "a", f), 0.3),
}


@pytest.mark.parametrize("change, expected", CHANGES.values(), ids=CHANGES)
@pytest.mark.slow
def test_any_change_rebuilds_the_report_once(sweep, change, expected):
    change(sweep)
    assert rebuilds(sweep) and not rebuilds(sweep)
    assert accuracy(sweep) == pytest.approx(expected)
    assert all((sweep / name).exists() for name in REPORT)


@pytest.mark.parametrize("name", [*REPORT, ".report.json"])
@pytest.mark.slow
def test_a_kill_before_any_write_leaves_no_old_file_and_is_made_good(sweep, monkeypatch, name):
    old = {each: (sweep / each).read_bytes() for each in REPORT}
    write_run(sweep / "c", [0.9], {"seed": 2})
    write = files.write

    def write_or_die(path, content):
        if os.fspath(path).endswith(name):
            raise Killed
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(files, "write", write_or_die)
        report.build(sweep, sweep)
    left = [each for each in REPORT if (sweep / each).exists()]
    assert all((sweep / each).read_bytes() != old[each] for each in left)
    assert "report.html" not in left or left == REPORT
    assert rebuilds(sweep) and accuracy(sweep) == pytest.approx(0.5)


def test_a_run_that_advances_during_a_build_makes_the_report_out_of_date(sweep, monkeypatch):
    def advance(_):
        replace_in(sweep / "a/metrics.jsonl", "0.2", "0.8")
        return []

    monkeypatch.setattr(Sheet, "panel_images", advance)
    report.build(sweep, sweep)
    assert accuracy(sweep) == pytest.approx(0.3)
    assert rebuilds(sweep) and accuracy(sweep) == pytest.approx(0.6)


def test_an_old_report_does_not_outlive_a_failed_update(sweep):
    (sweep / "a/metrics.jsonl").write_text('{"round": ')
    with pytest.raises(InputError, match="is damaged"):
        writer.update(sweep)
    assert not (sweep / "report.html").exists()


def test_a_mistyped_target_does_not_cost_the_report(sweep):
    with pytest.raises(InputError, match="target=90"):
        report.build(sweep, sweep, target=90)
    assert not rebuilds(sweep)
