"""Sections, the trivial score, tuned and fixed runs side by side, sweeps, and how to rerun."""

import json
import shlex

import numpy as np
import pytest
from scipy import stats

from normfed import report, tasks
from normfed.plotting.style import styled
from normfed.report import commands, figures, findings
from normfed.report.latex import as_latex
from normfed.tasks.trivial import trivial_score
from tests.report.workdirs import RATE, csv, overview, tidy, write_run, write_seeds, write_variant

ALPHA = "partition.alpha"


def test_the_trivial_scores_by_hand():
    assert trivial_score(tasks.classification(), np.array([2, 0, 2, 1])) == {"accuracy": 0.5}
    tokens = np.array([[3, 3, 1, 0], [2, 0, 0, 0]])
    assert trivial_score(tasks.next_token(), tokens) == {"accuracy": 0.5}
    numbers = np.array([[1.0, 10], [3, 24]])  # The errors of the means are 1 and 7.
    assert trivial_score(tasks.regression(), numbers) == {"rmse": 5}
    flags = np.array([[1, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]])
    # The third label never occurs, and so has no F1. Predicting the other two always is best.
    f1 = [2 * 3 / (4 + 3), 2 * 1 / (4 + 1)]
    assert trivial_score(tasks.multilabel(), flags) == {"macro_f1": pytest.approx(np.mean(f1))}
    own = tasks.classification()._replace(metrics=(tasks.Metric("mine", "mine"),))
    assert not trivial_score(own, np.array([0]))
    assert not trivial_score(tasks.next_token(), np.zeros((2, 2), int))


def test_a_method_that_predicts_one_class_is_no_success(tmp_path):
    for seed in range(2):
        # Only one run recorded the score, which holds for all that have its data.
        record = {"trivial": {"accuracy": 0.9}} if seed else {}
        write_run(tmp_path / f"a{seed}", [float(np.float32(0.9))], {"seed": seed}, record=record)
    write_seeds(tmp_path, "b", [0.5, 0.5], {"model.norm": "group"})
    runs = tidy(tmp_path)
    verdict, trivial = findings.headlines(runs)
    assert verdict.startswith("No clear winner") and "textbf" not in as_latex(runs)
    assert trivial.startswith("layer and group do not beat the trivial score of 90.00%")
    assert overview(runs).iloc[-1, 0] == "90.00" and set(csv(tmp_path).trivial) == {0.9}
    write_seeds(tmp_path, "c", [0.95, 0.95], {"model.norm": "rms"})
    verdict, trivial = findings.headlines(tidy(tmp_path))
    assert verdict.startswith("rms wins") and "rms" not in trivial


def test_each_data_set_and_model_has_a_section_with_short_labels(tmp_path):
    table = {"data.name": "/far/away/heart.csv", "data.scaling": "standard", "client.epochs": 5}
    for name, fields in {"a": {}, "b": {"model.name": "cnn"}, "c": table}.items():
        for norm, score in ("batch", 0.2), ("layer", 0.5):
            write_run(tmp_path / name / norm, [score], fields | {"model.norm": norm})
    rows = csv(tmp_path, baseline="layer")
    assert list(rows.section.unique()) == ["digits, mlp", "digits, cnn", "heart.csv, mlp"]
    assert list(rows.method) == ["batch", "layer"] * 3
    assert list(rows.lead[::2]) == pytest.approx([-0.3] * 3)
    assert list(rows["model.name"][::2]) == ["mlp", "cnn", "mlp"]
    report.build(tmp_path, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<h1>") == 3 and "<h1>heart.csv, mlp</h1>" in page
    assert (tmp_path / "figures/accuracy-section3.png").exists()
    report.build(tmp_path / "a", tmp_path)
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"accuracy"}


def test_variants_that_differ_in_their_model_share_a_section(tmp_path):
    write_variant(tmp_path, "a", [0], {})
    write_variant(tmp_path, "b", [0], {"model.name": "cnn"})
    assert list(csv(tmp_path).lead.notna()) == [False, True]


def test_a_swept_field_that_changes_the_examples_is_a_setting(tmp_path):
    for size in 8, 16:
        write_run(tmp_path / str(size), fields={"data.resize": size}, data=str(size))
    assert list(tidy(tmp_path).label) == ["layer, data resize 8", "layer, data resize 16"]


@pytest.mark.parametrize("fixed", [0.05, 0.1, 0.2])
def test_a_tuned_variant_stays_beside_the_same_at_a_fixed_rate(tmp_path, fixed):
    write_variant(tmp_path, "a", [0], {}, 0.1, chosen=False)
    write_variant(tmp_path, "a", [0, 1, 2], {}, 0.2)
    write_variant(tmp_path, "a", [0], {RATE: fixed})
    table = csv(tmp_path).set_index("method")
    assert table.seeds.to_dict() == {"a": 3, f"a, learning rate {fixed}": 1}
    assert set(table.baseline) == {"a"} and "not ended" not in report.format_table(tmp_path)


def test_a_value_that_lost_is_shown_if_other_seeds_of_it_have_finished(tmp_path):
    write_variant(tmp_path, "a", [0, 1], {}, 0.1, chosen=False)
    write_variant(tmp_path, "a", [0], {}, 0.2)
    write_variant(tmp_path, "a", [0], {}, 0.3, chosen=False)
    write_variant(tmp_path, "a", [1], {}, 0.3, chosen=False, status="unfinished")
    assert csv(tmp_path).set_index("method").seeds.to_dict() == {"a, learning rate 0.1": 2, "a": 1}


def by_setting(folder):
    with styled():
        drawings = figures.draw(tidy(folder))
        next(drawings)
        name, _, _, sheet = next(drawings)
    assert name == "by_setting"
    return sheet


def test_the_score_against_a_swept_number(tmp_path):
    for alpha in 10.0, 0.1, 1.0:
        write_seeds(tmp_path, f"a{alpha}", [0.4, 0.5, 0.6 + alpha / 100], {ALPHA: alpha})
        write_seeds(tmp_path, f"b{alpha}", [0.2], {ALPHA: alpha, "model.norm": "batch"})
    sheet = by_setting(tmp_path)
    (axes,) = sheet.figure.axes
    assert list(sheet.legend) == ["batch", "layer"]
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "alpha")
    line, _, (bars,) = axes.containers[1]
    expected = [[0.1, 150.1 / 3], [1, 151 / 3], [10, 160 / 3]]
    np.testing.assert_allclose(line.get_xydata(), expected)
    ends = stats.ttest_1samp([40, 50, 70], 0).confidence_interval()
    np.testing.assert_allclose(bars.get_segments()[-1][:, 1], ends)


@pytest.mark.parametrize(
    "field, values, scale, ticks",
    [
        ("client.epochs", [1, 2, 3], "linear", "1 2 3"),
        ("client.batch_size", [0, 2, 8, 32], "log", "2 8 32 all"),
        ("client.weight_decay", [0.0, 0.001, 0.01, 0.1], "symlog", "0 0.001 0.01 0.1"),
    ],
)
def test_the_axis_suits_the_values_also_for_one_method(tmp_path, field, values, scale, ticks):
    for value in values:
        write_run(tmp_path / str(value), fields={field: value})
    (axes,) = by_setting(tmp_path).figure.axes
    assert axes.get_xscale() == scale and len(axes.containers) == 1
    assert [label.get_text() for label in axes.get_xticklabels()] == ticks.split()


def test_the_methods_say_what_was_derived_and_with_which_data_and_software(tmp_path):
    run = write_run(tmp_path / "a", fields={"client.optimizer": "adam", "client.clip_norm": 2.0})
    record = tidy(run).run[0].record | {"format_version": 5, "versions": {"jax": "9.8.7"}}
    record["config"]["client"]["learning_rate"] = 0.001
    record["origins"] = {"chosen": [], "derived": {RATE: "client.optimizer"}, "kept": []}
    (run / "config.json").write_text(json.dumps(record))
    text = commands.methods_paragraph(tidy(run))
    assert "with adam at a learning rate of 0.001 (derived)." in text and "clip norm 2" in text
    assert "digits (fingerprint 0123456789)" in text and "jax 9.8.7" in text
    (command,) = commands.rerun(tidy(run))
    assert "optimizer=adam" in command and RATE not in command


def test_a_stored_default_that_has_moved_is_in_the_command(tmp_path):
    fields = {"client.optimizer": "adam", "model.norm": "batch", "statistics.policy": "hybrid"}
    fields |= {"statistics.hybrid_rate": 0.002, "server.faulty": 0}
    (command,) = commands.rerun(tidy(write_run(tmp_path / "a", fields=fields)))
    assert f"{RATE}=0.05" in command and "hybrid_rate=0.002" in command
    assert "privacy" not in command and "decay_rounds" not in command and "faulty" not in command


def test_a_grid_is_rerun_as_a_sweep_and_anything_else_run_by_run(tmp_path):
    for alpha, norm in (0.1, "batch"), (0.1, "layer"), (1.0, "batch"):
        write_seeds(tmp_path, f"{norm}{alpha}", [0.5, 0.5], {ALPHA: alpha, "model.norm": norm})
    (command,) = commands.rerun(tidy(tmp_path))
    assert command.count("--variant") == 3 and command.count("--sweep") == 1
    write_seeds(tmp_path, "last", [0.5, 0.5], {ALPHA: 1.0})
    (command,) = commands.rerun(tidy(tmp_path))
    assert [word for word in shlex.split(command) if word.startswith(("--var", "--sweep"))] == [
        "--variant=batch:model.norm=batch",
        "--variant=layer:model.norm=layer",
        f"--sweep={ALPHA}=0.1,1.0",
        "--sweep=seed=0,1",
    ]


def test_where_many_fields_differ_a_label_names_only_what_its_runs_change(tmp_path):
    write_run(tmp_path / "a", fields={"client.epochs": 5, "client.momentum": 0.5})
    write_run(tmp_path / "b", fields={"client.batch_size": 8, "data.flip": True})
    write_run(tmp_path / "c")
    assert set(tidy(tmp_path).label) == {
        "layer, local epochs 5, momentum 0.5",
        "layer, batch size 8, data flip",
        "layer, defaults",
    }
