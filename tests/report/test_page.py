import html
import json
import re
import subprocess
import sys

import matplotlib
import numpy as np
import pytest

from normfed import report
from normfed.config import methods
from normfed.plotting import lines
from normfed.plotting.colours import GREY, NORM_COLOURS
from normfed.plotting.style import styled
from normfed.report import figures
from tests.report.workdirs import format_2, tidy, write_diagnostics, write_run

NAME = r"<script>$\frac$ & 数"  # markup, broken mathtext, and a glyph that the font lacks


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    run = write_run(root / NAME, [0.2, 0.4], {"data.name": NAME, "data.directory": NAME})
    partition = {"class_names": [NAME, "$^$"], "class_counts": [[i, 1] for i in range(1000)]}
    (run / "partition.json").write_text(json.dumps(partition))
    row = {"round": 1, "client": 0, "examples": 5, "weight_norm": 1.0, "gradient_cosine": 0.1}
    layers = [{"layer": "conv", "scale_invariant": True}, {"layer": NAME}]
    write_diagnostics(run, [row | layer for layer in layers])
    write_run(
        root / "b",
        [0.1],
        {"data.name": NAME},
        status={"state": "diverged", "round": 2, "client": 3},
    )
    write_run(root / "c", None, {"seed": 1, "data.name": NAME}, status=None)
    (root / "figures").mkdir()
    (root / "figures" / "shift.png").write_text("stale")
    (root / "figures" / "mine.png").write_text("the user's")
    report.build([root], root, target=0.3)
    return root


def test_the_files(built):
    names = ["accuracy", "weights", "orthogonality", "partition"]
    expected = {f"{name}.{kind}" for name in names for kind in ("png", "pdf")} | {"mine.png"}
    assert {path.name for path in (built / "figures").iterdir()} == expected
    assert (built / "figures" / "accuracy.pdf").read_bytes().startswith(b"%PDF")
    assert "rounds to 30" in (built / "table.tex").read_text()
    assert len((built / "table.csv").read_text().splitlines()) == 3


def test_the_page_is_self_contained_and_leads_with_the_table(built):
    page = (built / "report.html").read_text()
    assert {link[0] for link in re.findall(r'(?:src|href)="(#|data:|.)', page)} == {"#", "d"}
    assert page.index("40.00") < page.index("<img")
    assert page.count("<figcaption>") == 4
    assert "<script>" not in page and NAME in html.unescape(page)


def test_the_page_says_what_went_wrong_and_where_the_lemma_fails(built):
    page = html.unescape((built / "report.html").read_text())
    assert "diverged in round 2 on client 3" in page
    assert "unfinished, at round 0 of 4" in page
    assert f"{NAME} (not known to be scale-invariant); conv (the update is not plain SGD)" in page


def test_a_run_without_any_round_has_a_page(tmp_path):
    report.build([write_run(tmp_path / "a", [], {"rounds": 0})], tmp_path)
    assert "There is no score" in (tmp_path / "report.html").read_text()


def test_the_curve_is_the_mean_and_the_band_the_range(tmp_path):
    for seed, curve in enumerate([[0.1, 0.2], [0.3, 0.8]]):
        write_run(tmp_path / str(seed), curve, {"seed": seed})
    (axes,) = accuracy_sheet(tmp_path).figure.axes
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[1, 20], [2, 50]])
    assert axes.lines[0].get_color() == NORM_COLOURS["layer"]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1].round()) == {10, 20, 30, 80}


@pytest.mark.parametrize("settings, norms", [(9, 1), (3, 6), (12, 2)])
def test_lines_in_a_panel_never_look_alike(tmp_path, settings, norms):
    for i in range(settings):
        for norm in list(methods.REGISTRY["model.norm"])[:norms]:
            write_run(tmp_path / f"{norm}{i}", fields={"model.norm": norm, "rounds": i})
    facets = lines.facets(tidy(tmp_path), most=3)
    looks = [set(zip(facet.colour, facet.marker, strict=True)) for facet in facets.values()]
    assert len(facets) <= 3 and sum(map(len, looks)) == settings * norms


def test_a_setting_too_long_for_a_title_is_in_the_legend(tmp_path):
    for i in (1, 2):
        for norm in ("none", "layer", "group"):
            fields = {"model.norm": norm, "data.directory": f"{i}{'x' * 40}"}
            write_run(tmp_path / f"{norm}{i}", fields=fields)
    facets = lines.facets(tidy(tmp_path), most=3)
    assert list(facets) == ["setting 1", "setting 2"]
    assert f"setting 2: data directory 2{'x' * 40}" in lines.legend(facets)


def accuracy_sheet(folder):
    with styled():
        return next(figures.draw(tidy(folder))).sheet


def test_norms_from_plug_ins_have_their_own_colours_in_figures_and_tables(tmp_path):
    for norm in "layer", "mine", "yours":
        write_run(tmp_path / norm, fields={"model.norm": norm})
    sheet = accuracy_sheet(tmp_path)
    _, mine, yours = drawn = [line.get_color() for line in sheet.figure.axes[0].lines[:3]]
    assert len({mine, yours} - {GREY, NORM_COLOURS["layer"]}) == 2
    assert [sheet.legend[norm]["color"] for norm in ("layer", "mine", "yours")] == drawn
    report.build(tmp_path, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert f'{mine}"></i>mine' in page and f'{yours}"></i>yours' in page


@pytest.mark.parametrize("status", ["finished", "unfinished"])
@pytest.mark.parametrize("settings", [1, 2])
def test_a_single_test_batch_score_does_not_look_like_the_real_one(tmp_path, status, settings):
    for i in range(settings):
        fields = {"model.norm": "batch", "client.epochs": i + 1}
        extra = {"test/accuracy_batch_statistics": 0.75}
        write_run(tmp_path / str(i), [0.25], fields, status, extra)
        write_run(tmp_path / f"layer{i}", [0.5], {"client.epochs": i + 1}, status)
    sheet = accuracy_sheet(tmp_path)

    def look(line):
        return line.get_markerfacecolor() == "none", line.get_markersize()

    def looks_at(percent):
        points = [line for line in sheet.figure.axes[0].lines if line.get_marker() in ("o", "s")]
        return {look(line) for line in points if list(line.get_ydata()) == [percent]}

    (real,), (test_batch,) = looks_at(25), looks_at(75)
    assert not real[0] and test_batch[0]  # filled and hollow
    assert test_batch[1] > 1.5 * real[1]  # so that neither hides the other at the same score
    keys = dict(zip(sheet.legend, sheet.figure.legends[0].get_lines(), strict=True))
    for label, drawn in ("inference mode", real), ("test-batch statistics", test_batch):
        assert keys[label].get_marker() == "o" and look(keys[label]) == drawn


def test_the_legend_shows_no_marker_that_the_curves_lack(tmp_path):
    write_run(tmp_path / "a", [0.25] * 20, extra={"test/accuracy_batch_statistics": 0.75})
    assert accuracy_sheet(tmp_path).legend["test-batch statistics"]["marker"] == ""


def test_a_method_without_a_global_model_is_explained_without_naming_others(tmp_path):
    fields, record = {"statistics.policy": "mine"}, format_2(has_global_model=False)
    extra = {"clients/accuracy_mean": 0.8}
    report.build(write_run(tmp_path / "a", fields=fields, extra=extra, record=record), tmp_path)
    page = re.sub(r'"data:[^"]*"', "", (tmp_path / "report.html").read_text())
    assert "50.00†" in page and "have no global model" in page
    assert page.index("80.00") < page.index("50.00†") and "of the global model" not in page
    page = page.replace("<li>partition.local=False</li>", "")  # That is a field, and no policy.
    assert not re.search(r"\b(local(?! epoch)|fedbn)\b", page)


def test_the_users_matplotlib_settings_neither_matter_nor_change(tmp_path):
    run = write_run(tmp_path / "a")
    report.build([run], tmp_path / "plain")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        report.build([run], tmp_path / "styled")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    plain, styled = ((tmp_path / name / "report.html").read_text() for name in ("plain", "styled"))
    assert plain == styled


def test_it_loads_neither_jax_nor_pyplot(tmp_path, pytestconfig):
    script = (
        "import sys; from normfed import report; report.build(sys.argv[1], sys.argv[1]); "
        "print(*{'jax', 'normfed.experiment', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write_run(tmp_path / "a")]
    assert not subprocess.check_output(command, cwd=pytestconfig.rootpath).strip()
