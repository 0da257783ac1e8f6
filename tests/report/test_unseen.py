"""The table and the sentences on the clients that never trained."""

import pytest

from normfed import report
from normfed.report import findings, tables
from tests.report.workdirs import csv, overview, tidy, write_run


def write(root, norm, held_out, scores, adapted=None):
    for seed, score in enumerate(scores):
        extra = {"unseen/accuracy": score, "unseen/accuracy_tuned": score and score + 0.25}
        extra |= {"unseen/accuracy_adapted": adapted[seed]} if adapted else {}
        fields = {"model.norm": norm, "partition.unseen": held_out, "seed": seed}
        name = f"{norm}{held_out.encode().hex()}{seed}"
        write_run(root / name, [0.9], fields, extra=extra, data=held_out)


def test_leaving_one_out_gives_a_column_each_their_mean_and_paired_leads(tmp_path):
    write(tmp_path, "batch", "photo", [0.20, 0.30], adapted=[0.40, 0.52])
    write(tmp_path, "batch", "sketch", [0.10, 0.20], adapted=[0.30, 0.40])
    write(tmp_path, "layer", "photo", [0.30, 0.30])
    write(tmp_path, "layer", "sketch", [0.20, 0.20])
    runs = tidy(tmp_path)
    table = overview(runs)[""]
    assert list(table.index) == ["batch", "batch, adapted", "batch, tuned", "layer", "layer, tuned"]
    assert list(table) == ["photo", "sketch", "mean of these", "lead over batch"]
    # The seeds gain 20 and 21 points, so the interval is 20.5 +- 12.706 * 0.5.
    assert list(table.loc["batch, adapted"]) == [
        *("46.00 ± 8.49", "35.00 ± 7.07", "40.50 ± 7.78", "+20.50 [14.15, 26.85]")
    ]
    assert findings.headlines(runs)[0].startswith(
        "In the mean over photo and sketch, each held out in turn, adapted batch has the best "
        "accuracy without labels, 40.50%."
    )
    text = " ".join(report.format_summary(tmp_path).split())
    assert "Its lead over layer may be chance." in text
    assert "unlabelled examples gains 20.50 points (95% interval 14.15 to 26.85) for batch" in text
    assert "layer has nothing to adapt without labels" in text
    assert list(csv(tmp_path).unseen_accuracy) == pytest.approx([0.25, 0.3, 0.15, 0.2])


def test_one_method_has_the_same_table_and_a_seed_that_lacks_a_column_has_no_mean(tmp_path):
    write(tmp_path, "batch", "0", [0.2, 0.4], adapted=[0.2, 0.4])
    write(tmp_path, "batch", "1", [0.6], adapted=[0.6])
    assert list(overview(tidy(tmp_path))[""].loc["batch"]) == [
        *("30.00 ± 14.14", "60.00*", "40.00*", "baseline")
    ]
    assert "Adapting leaves the score of batch as it is" in report.format_summary(tmp_path)


def test_swept_shares_are_settings_and_have_no_mean(tmp_path):
    for share in "0.1", "0.5":
        write(tmp_path, "batch", share, [0.2])
        write(tmp_path, "layer", share, [0.3])
    table = overview(tidy(tmp_path))
    assert list(table["unseen 0.5"]) == ["50% of the clients", "lead over batch"]


def test_a_single_run_shows_its_table_and_an_undefined_score_is_explained(tmp_path):
    write(tmp_path, "layer", "<b>", [None])
    runs = tidy(tmp_path)
    assert "Accuracy on the clients that never trained:" in tables.as_text(runs)
    assert findings.headlines(runs)[0].startswith("On the unseen client <b>, there is no accuracy")
