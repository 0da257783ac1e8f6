"""The scripts behind docs/results.md."""

import os
import shutil
import subprocess

import pandas as pd
import pytest

from normfed.report import scores
from results import page, summaries, summarize, summarize_unseen, tables
from tests.report.workdirs import write_diagnostics, write_run, write_variant


@pytest.mark.parametrize("path", page.PAGES, ids=lambda path: path.name)
def test_the_tables_are_those_of_the_summaries(path):
    text = path.read_text("utf-8")
    assert "<!-- end -->" in text
    assert page.fill(text) == text


def test_a_score_takes_the_last_fifth_of_what_a_run_has():
    curve = pd.Series([99.0] + [40.0, 46.0] * 5 + [None], range(400, 520, 10))
    assert tables.score(curve) == "43.0 ± 3.2"  # the root of 10 * 9 / 9


def test_a_paired_difference_compares_the_same_rounds_when_one_run_is_longer():
    runs = pd.DataFrame({"long": [30.0, 40.0, 90.0], "short": [31.0, 43.0, None]}, [16, 20, 24])
    assert tables.difference(runs["short"], runs["long"]) == "2.0 ± 1.4"  # of 1 and 3
    assert tables.difference(runs["long"], runs["short"]) == "-2.0 ± 1.4"


def test_a_score_that_rounds_to_zero_has_no_sign():
    assert tables.score(pd.Series([-0.04, -0.04], [16, 20])) == "0.0 ± 0.0"


def test_markdown_keeps_text_as_it_is():
    lines = tables.markdown(["a|b", "Rate"], [["007", "0.100"], ["1e3", ""]]).splitlines()
    assert lines == [r"| a\|b | Rate |", "|---|--:|", "| 007 | 0.100 |", "| 1e3 |  |"]


def test_rounds_to_a_target():
    curve = pd.Series({10: 30.0, 20: 40.0, 30: 35.0, 1000: 45.0, 1010: None})
    assert tables.rounds_to(40, curve) == "20"
    assert tables.rounds_to(50, curve) == "not reached"


def test_one_lucky_evaluation_does_not_reach_a_target_once_smoothed():
    curve = pd.Series([30.0, 45, 30, 40, 40, 40, 50, 50], index=range(10, 90, 10))
    assert (
        tables.rounds_to(40, summaries.smoothed(curve)) == "50"
    )  # the means are 37, 39, 40 and 44


def test_a_summary_replaces_the_runs_of_its_workdir_and_keeps_the_others(tmp_path):
    write_run(tmp_path / "here/a", [0.1, 0.2])
    write_run(tmp_path / "here/b", [0.3])
    write_run(tmp_path / "there/a", [0.4, 0.5])
    for workdir in "here", "there":
        summarize.summarize(tmp_path / workdir, tmp_path / "out.csv")
    rows = pd.read_csv(tmp_path / "out.csv").values.tolist()
    assert rows == [["a", 1, 0.4], ["a", 2, 0.5], ["b", 1, 0.3]]


def test_a_short_trial_does_not_replace_a_longer_run(tmp_path, capsys):
    write_run(tmp_path / "full/a", [0.1, 0.2])
    write_run(tmp_path / "trial/a", [0.4])
    write_run(tmp_path / "trial/new", [0.3])
    for workdir in "full", "trial":
        summarize.summarize(tmp_path / workdir, tmp_path / "out.csv")
    rows = pd.read_csv(tmp_path / "out.csv").values.tolist()
    assert rows == [["a", 1, 0.1], ["a", 2, 0.2], ["new", 1, 0.3]]
    assert "keeps its 2 rounds of a, not these 1" in capsys.readouterr().out


def test_the_layers_summary_has_cohort_means_and_the_least_share_of_any_round(tmp_path):
    run = write_run(tmp_path / "runs/a", [0.1, 0.2])
    rows = [(1, 0, 0.2, None), (1, 1, 0.8, None), (2, 0, 0.4, 0.1), (2, 1, 0.6, 0.5)]
    names = "round", "client", "weight_share", "gradient_cosine"
    write_diagnostics(run, [dict(zip(names, row, strict=True), layer="dense") for row in rows])
    summarize.summarize(tmp_path / "runs", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out_layers.csv").values.tolist() == [["a", 2, "dense", 0.3, 0.2]]


def test_a_score_over_seeds_says_how_many_diverged(tmp_path, monkeypatch):
    rows = ["accuracy,accuracy_std,finished,diverged", "0.5,0.01,3,0", "0.1,0.002,2,1", ",,0,3"]
    (tmp_path / "made.csv").write_text("\n".join(rows))
    monkeypatch.setattr(summaries, "HERE", tmp_path)
    texts = summaries.over_seeds("made").apply(tables.with_spread, axis=1).tolist()
    assert texts == ["50.0 ± 1.0", "10.0 ± 0.2, 1 diverged", "diverged"]


def test_scores_by_seed_take_the_last_fifth_of_finished_runs():
    runs = {"variant=a,seed=0": [0.9] + [0.4, 0.5] * 5, "variant=a,seed=1": [0.3] * 5}
    rows = [(run, 400 + 10 * i, x) for run, curve in runs.items() for i, x in enumerate(curve)]
    frame = summaries.tidy(pd.DataFrame(rows, columns=["run", "round", "test/accuracy"]))
    assert scores.by_seed(frame, "accuracy")["a"].dropna().to_dict() == {0: pytest.approx(0.45)}


def test_a_lead_pairs_the_seeds_that_both_have():
    runs = {"layer": [0.1, 0.2, 0.3, 0.4], "a": [0.11, 0.22, 0.33], "b": [0.07]}
    rows = [(f"variant={v},seed={i}", 1, x) for v, own in runs.items() for i, x in enumerate(own)]
    frame = summaries.tidy(pd.DataFrame(rows, columns=["run", "round", "test/accuracy"]))
    # The differences 1, 2 and 3 have a standard error of 0.577, and Student's factor is 4.303.
    leads = scores.summarize(frame).apply(tables.lead_in, axis=1)
    assert leads.tolist() == ["", "2.0 [-0.5, 4.5]", "-3.0"]


def test_the_ceiling_is_the_test_score_of_the_epoch_that_validates_best(tmp_path, monkeypatch):
    # Epoch 2 has the best mean on validation. The first seed, and the test set, prefer others.
    runs = {0: [(0.6, 0.1), (0.5, 0.4), (0.1, 0.9)], 1: [(0.2, 0.1), (0.5, 0.6), (0.1, 0.9)]}
    # The averaged model validates best in epoch 1.
    rows = [
        (f"variant=layer,seed={seed}", epoch, *pair, 1 / epoch, epoch / 10)
        for seed in runs
        for epoch, pair in enumerate(runs[seed], 1)
    ]
    names = ["validation/accuracy", "test/accuracy"]
    columns = ["run", "round", *names, *(f"{name}_averaged" for name in names)]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "ceiling.csv")
    monkeypatch.setattr(summaries, "HERE", tmp_path)
    assert tables.ceiling().splitlines()[2:] == [
        "| `layer` | 2 | 50.0 ± 14.1 (2) | 10.0 ± 0.0 (1) |"
    ]


def test_the_clients_scores_come_from_the_runs_that_the_table_names(tmp_path, monkeypatch):
    runs = {(1, 0): [1, 1, 1], (2, 0): [0, 0.2, 0.4], (2, 1): [0, 0, 1]}
    name = "variant=a,rate={},seed={}".format
    (tmp_path / "made.csv").write_text(f'variant,runs\na,"{name(2, 1)}; {name(2, 0)}"')
    rows = [(name(*run), 12 + 4 * i, x, 0.5) for run in runs for i, x in enumerate(runs[run])]
    columns = ["run", "round", "clients/accuracy_mean", "test/accuracy"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "made_runs.csv")
    monkeypatch.setattr(summaries, "HERE", tmp_path)
    by_seed = scores.by_seed(summaries.runs_of("made"), "client_mean")
    assert by_seed["a"].to_dict() == pytest.approx({0: 0.3, 1: 0.5})


def test_unseen_scores_are_means_over_the_clients_and_tuned_ones_lead_tuned_layer_norm():
    # Layer norm has 0.3 and 0.5 in every seed, and 0.2 more when it is tuned.
    rows = [
        row
        for seed in range(3)
        for client, x in (("a", 0.3), ("b", 0.5))
        for row in (
            ("layer", seed, client, x, None, x + 0.2),
            ("batch", seed, client, x - 0.01 * (seed + 1), x + 0.1, x + 0.25),
        )
    ]
    rows.append(("batch", 3, "a", 0.9, 0.9, 0.9))  # This seed lacks a client.
    forms = ["unseen_accuracy", "unseen_accuracy_adapted", "unseen_accuracy_tuned"]
    runs = pd.DataFrame(rows, columns=["variant", "seed", "partition.unseen", *forms])
    assert tables._on_unseen(runs) == {
        "`layer`": "40.0",
        "`batch`": "38.0<br>-2.0 [-4.5, 0.5]",
        "`batch`, adapted": "50.0<br>**10.0 [10.0, 10.0]**",
        "`layer`, tuned": "60.0",
        "`batch`, tuned": "65.0<br>**5.0 [5.0, 5.0]**",
    }


def test_the_unseen_summary_has_the_finished_runs_scores(tmp_path):
    fields = {"partition.unseen": "north", "client.learning_rate": 0.1}
    extra = {"unseen/accuracy": 0.25, "unseen/accuracy_tuned": 0.75}
    write_run(tmp_path / "runs/a", fields=fields, extra=extra)
    write_run(tmp_path / "runs/b", fields=fields | {"seed": 1}, extra=extra, status="unfinished")
    summarize_unseen.summarize(tmp_path / "runs", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == [",0,0.2500,,0.7500,north,0.1000"]


def test_the_unseen_summary_leaves_out_the_rates_that_lost_in_tuning(tmp_path):
    for rate, chosen in (0.1, False), (0.2, True), (0.3, False):
        fields = {"partition.unseen": "north", "client.learning_rate": rate}
        write_variant(tmp_path / "runs", "layer", [0], fields, tuned=rate, chosen=chosen)
    summarize_unseen.summarize(tmp_path / "runs", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["client.learning_rate"].tolist() == [0.2]


@pytest.mark.parametrize(
    "script, name, summary",
    [
        ("run.sh", "failure_map", "failure_map.csv"),
        ("run.sh", "cnn", "cnn.csv"),
        ("federations.sh", "office", "federations_office.csv"),
        ("new_clients.sh", "pacs", "new_clients_pacs.csv"),
        ("uploads.sh", "faulty", "uploads_faulty.csv"),
    ],
)
def test_a_script_replaces_a_published_summary_only_if_asked(tmp_path, script, name, summary):
    shutil.copytree(summaries.HERE, tmp_path / "results", ignore=shutil.ignore_patterns("*.csv"))
    # In Python's place, this writes the table of a launch, or the file that is to be summarized.
    (tmp_path / "python").write_text(
        '#!/bin/sh\nif [ "$1" = launch.py ]\n'
        "then for flag; do case $flag in --workdir=*) workdir=${flag#*=};; esac; done\n"
        'mkdir -p "$workdir" && touch "$workdir/table.csv"\n'
        'else touch "$3"; fi\n'
    )
    (tmp_path / "python").chmod(0o755)

    def publishes(*flags, **variables):
        variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        subprocess.run(
            ["bash", tmp_path / "results" / script, name, *flags], env=variables, check=True
        )
        found = (tmp_path / "results" / summary).exists()
        (tmp_path / "results" / summary).unlink(missing_ok=True)
        return found

    # Even the bare command may be another experiment, as where the published one ran on JPEG.
    assert not publishes() and list(tmp_path.glob(f"runs/*/{summary}"))
    assert not publishes("--config.rounds=1")
    assert publishes(PUBLISH="1") and publishes("--config.rounds=1", PUBLISH="1")
