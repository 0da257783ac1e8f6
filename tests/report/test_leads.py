"""Leads, verdicts and the names of methods, on runs that are written by hand."""

import pandas as pd
import pytest
from scipy import stats

from normfed import report
from normfed.errors import InputError
from normfed.report import findings
from normfed.report.latex import as_latex
from tests.report import workdirs
from tests.report.workdirs import overview, tidy, write_run, write_seeds


def csv(folder, baseline=None):
    return workdirs.csv(folder, baseline=baseline).set_index("method")


def norms(root, **scores):
    for norm, each in scores.items():
        write_seeds(root, norm, each, {"model.norm": norm})


def test_the_interval_is_scipys_over_the_seeds_in_common(tmp_path):
    norms(tmp_path, batch=[0.3, 0.5, 0.4, 0.9], layer=[0.42, 0.55, 0.49])
    expected = stats.ttest_rel([0.42, 0.55, 0.49], [0.3, 0.5, 0.4]).confidence_interval()
    row = csv(tmp_path).loc["layer"]
    assert [row.lead, row.lead_low, row.lead_high] == pytest.approx([0.26 / 3, *expected])
    row = csv(tmp_path, baseline="layer").loc["batch"]
    assert [row.lead_high, row.lead_low] == pytest.approx([-end for end in expected])
    with pytest.raises(InputError, match="not one of: batch, layer"):
        csv(tmp_path, baseline="group")


def test_pairing_finds_a_lead_that_the_spread_over_seeds_would_hide(tmp_path):
    norms(tmp_path, batch=[0.3, 0.6, 0.9], layer=[0.32, 0.621, 0.919])
    table = tidy(tmp_path)
    assert findings.headlines(table)[0].startswith("layer wins, with a test accuracy of 62.00%")
    latex = as_latex(table)
    assert r"\textbf{62.00" in latex and latex.count("textbf") == 1


def test_methods_are_level_if_the_interval_holds_zero(tmp_path):
    norms(tmp_path, none=[0.1, 0.2, 0.1], layer=[0.6, 0.8, 0.7], group=[0.62, 0.7, 0.66])
    table = tidy(tmp_path)
    (line,) = findings.headlines(table)
    assert line.startswith("No clear winner: layer and group are level, as far as these seeds")
    assert "layer leads none by 56.67" in line
    assert "textbf" not in as_latex(table)


def test_one_seed_names_no_winner(tmp_path):
    norms(tmp_path, none=[0.1], layer=[0.9])
    (line,) = findings.headlines(tidy(tmp_path))
    assert "layer" not in line and "--sweep=seed=0,1,2" in line


def test_the_test_set_cannot_pick_a_winner_that_validation_did_not(tmp_path):
    write_seeds(tmp_path, "a", [0.5, 0.6], {"model.norm": "layer"}, validation=[0.9, 0.9])
    write_seeds(tmp_path, "b", [0.7, 0.801], {"model.norm": "group"}, validation=[0.8, 0.8])
    (line,) = findings.headlines(tidy(tmp_path))
    assert line.startswith(
        "No clear winner: layer is best on validation, but on the test set group"
    )


def test_a_method_without_a_global_model_or_with_a_diverged_seed_cannot_win(tmp_path):
    norms(tmp_path, batch=[0.3, 0.4], layer=[0.5, 0.601], none=[0.99])
    write_run(tmp_path / "x", fields={"model.norm": "none", "seed": 1}, status=DIVERGED)
    write_seeds(tmp_path, "f", [0.9, 0.9], {"model.norm": "batch", "statistics.policy": "fedbn"})
    line, *_ = findings.headlines(tidy(tmp_path))
    assert line.startswith("layer wins") and line.endswith("Not ranked: none and batch + fedbn.")
    assert pd.isna(csv(tmp_path).lead["batch + fedbn"])


DIVERGED = {"state": "diverged", "round": 7, "client": 3}


def test_runs_on_different_data_are_not_compared(tmp_path):
    for seed in 0, 1:
        write_run(tmp_path / f"a{seed}", [0.2], {"seed": seed}, data="a")
        write_run(tmp_path / f"b{seed}", [0.9], {"seed": seed}, data="b")
    assert "win" not in report.format_summary(tmp_path) and csv(tmp_path).lead.isna().all()


def test_each_policy_has_a_row_a_name_and_a_colour(tmp_path):
    policies = ["sync", "average", "pooled", "recompute", "freeze", "shared", "hybrid"]
    for policy in policies:
        write_run(tmp_path / policy, fields={"model.norm": "batch", "statistics.policy": policy})
    fields = {"model.norm": "batch", "statistics.policy": "hybrid", "statistics.hybrid_rate": 0.1}
    write_run(tmp_path / "tuned", fields=fields)
    table = tidy(tmp_path)
    assert list(overview(table).index)[:4] == [
        "batch",
        "batch + freeze",
        "batch + hybrid, hybrid rate 0.002",
        "batch + hybrid, hybrid rate 0.1",
    ]
    assert table.colour.nunique() == 8


def test_methods_are_compared_within_each_setting(tmp_path):
    for epochs, ahead, behind in (1, "batch", "layer"), (5, "layer", "batch"):
        for norm, each in (ahead, [0.8, 0.9]), (behind, [0.5, 0.601]):
            fields = {"model.norm": norm, "client.epochs": epochs}
            write_seeds(tmp_path, f"{norm}{epochs}-", each, fields)
    table = tidy(tmp_path)
    first, second = findings.headlines(table)
    assert first.startswith("With local epochs 1: batch wins")
    assert second.startswith("With local epochs 5: layer wins")
    rows = overview(table)
    assert list(rows.columns[2:]) == [
        ("local epochs 5", "test accuracy"),
        ("local epochs 5", "lead over batch"),
    ]
    assert [text[:6] for text in rows.loc["layer"].iloc[1::2]] == ["-29.95", "+29.95"]
    assert "client.epochs" not in as_latex(table) + report.format_table(tmp_path)
    assert "$-$29.95 {[}$-$30.59, $-$29.31{]}" in as_latex(table)


def test_the_metrics_have_the_settings_as_columns(tmp_path):
    norms(tmp_path, batch=[0.1, 0.2], layer=[0.3, 0.4])
    frame = report.load_metrics(tmp_path, fields=["data.name"])
    assert list(frame)[3:] == ["seed", "model.norm", "data.name"]
    assert frame.set_index(["model.norm", "seed"])["test/accuracy"]["layer", 1] == 0.4
    with pytest.raises(InputError, match="nrom"):
        report.load_metrics(tmp_path, fields=["model.nrom"])
