"""What the report says of the floor and the ceiling."""

import json

import pytest

from normfed.report import bounds, findings, tables
from normfed.report.tuning import validation_scores
from normfed.workdir.runs import find_runs
from tests.report import workdirs

ALONE, POOLED = {"partition.local": True}, {"partition.centralized": True}


def write(root, name, scores, fields, clients=(), kind="natural", shared=True):
    """A run for each score. `clients` has the scores of ann, bo and 7 for each seed."""
    for seed, score in enumerate(scores):
        own = clients[seed] if clients else [score] * 3
        folder = workdirs.write_run(
            root / f"{name}{seed}",
            [score],
            fields | {"seed": seed, "partition.kind": kind},
            extra={"clients/accuracy_mean": sum(own) / 3},
            record=workdirs.format_2(has_global_model=shared and "partition.local" not in fields),
        )
        columns = {"client": ["ann", "bo", 7, "new"], "unseen": [False, False, False, True]}
        columns |= {"examples": [9] * 4, "train_examples": [9] * 4, "accuracy": [*own, score]}
        content = {"round": 1, "columns": columns}
        (folder / "client_scores.json").write_text(json.dumps(content))
        part = {"variant": name, "position": 0, "fields": list(fields), "baseline": "fed"}
        part |= {"contest": name, "candidates": {}, "values": {}, "tuning_seed": 0, "chosen": True}
        (folder / "comparison.json").write_text(json.dumps(part))


def three(root, **options):
    write(root, "fed", [0.7, 0.8], {}, [[0.8, 0.6, 0.5], [0.8, 0.8, 0.5]], **options)
    options.pop("shared", None)
    write(root, "alone", [0.5, 0.58], ALONE, [[0.5, 0.9, 0.5], [0.6, 0.7, 0.5]], **options)
    write(root, "pooled", [0.78, 0.86], POOLED, **options)
    return workdirs.tidy(root)


def test_a_method_is_placed_between_its_floor_and_its_ceiling(tmp_path):
    # The leads are 20 and 22, and -8 and -6: a standard error of 1, times Student's 12.71.
    assert bounds.sentences(three(tmp_path)) == [
        "With fed, federating paid for 1 of 3 clients; bo did better alone; client 7 did the same. "
        "On its own test data after the last round, the average client gains 5.00 points (95% "
        "interval -58.53 to 68.53). On the whole test split, fed (75.00%) leads training alone "
        "(54.00%) by 21.00 points (95% interval 8.29 to 33.71), and trails centralized training "
        "(82.00%) by 7.00 points (95% interval -5.71 to 19.71). That is 75% of the way from floor "
        "to ceiling."
    ]


def test_clients_that_each_seed_makes_anew_are_counted_seed_by_seed(tmp_path):
    (text,) = bounds.sentences(three(tmp_path, kind="iid"))
    assert "paid for 3 of 6 clients of 2 seeds; 1 did better alone; 2 did the same." in text


def test_a_method_without_a_global_model_is_placed_by_its_clients(tmp_path):
    (text,) = bounds.sentences(three(tmp_path, shared=False))
    assert "On the clients' own test data, fed (66.67%) leads training alone (61.67%)" in text


def test_both_bounds_stand_in_the_first_table_and_neither_wins(tmp_path):
    three(tmp_path)
    write(tmp_path, "other", [0.3, 0.401], {"model.norm": "group"})
    runs = workdirs.tidy(tmp_path)
    first = workdirs.overview(runs)[""]
    assert first.loc["alone", "test accuracy"] == "54.00 ± 5.66" + tables.ALONE
    assert first.loc["alone", "lead over fed"] == "-21.00 [-33.71, -8.29]"
    verdict = findings.headlines(runs)[0]
    assert verdict.startswith("fed wins") and "pooled" not in verdict


@pytest.mark.parametrize("other", [{"partition.num_clients": 5}, {"data.validation_fraction": 0.1}])
def test_a_floor_of_other_clients_is_not_compared(other, tmp_path):
    write(tmp_path, "fed", [0.7], {})
    write(tmp_path, "alone", [0.5], ALONE | other)
    assert bounds.sentences(workdirs.tidy(tmp_path)) == []


def test_tuning_goes_by_the_clients_own_models_if_every_trial_has_logged_them(tmp_path):
    def trial(name, of_mean, **more):
        extra = {f"validation/{k}": v for k, v in ({"accuracy": of_mean} | more).items()}
        return find_runs(workdirs.write_run(tmp_path / name, extra=extra))[0]

    trials = [trial("a", 0.6, accuracy_clients=0.7), trial("b", 0.5, accuracy_clients=0.9)]
    assert validation_scores(trials) == [0.7, 0.9]
    assert validation_scores([*trials, trial("earlier", 0.4)]) == [0.6, 0.5, 0.4]
