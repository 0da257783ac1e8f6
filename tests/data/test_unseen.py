"""`partition.unseen`: who is set apart, and that nothing is fitted to them."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

from normfed import data, experiment
from normfed.config.choices import choices_of, with_changes
from normfed.data import unseen
from normfed.errors import InputError
from normfed.experiment import preprocessing, resolution
from normfed.experiment.build import Materials
from normfed.experiment.data import divide

SITES = np.repeat(["a", "b", "c", "d"], 30)


def run_data(fields, dataset=None):
    materials = Materials(dataset=dataset)
    settings = resolution.resolve(choices_of(with_changes({}, fields)), materials)
    return settings, divide(settings, materials.dataset(settings))


def what_trains(fields, dataset=None):
    """All that reaches training, tuning, the diagnostics and the released files."""
    settings, found = run_data(fields, dataset)
    fitted = preprocessing.to_json(preprocessing.fit(settings, found, None))
    examples = [(found.train.x[own], found.train.y[own]) for own in found.clients]
    examples += [split[:2] for split in found.held_out.values()]
    arrays = [(array.dtype.name, array.tolist()) for pair in examples for array in pair]
    return settings.task.kind, settings.privacy.delta, json.dumps(fitted), arrays


def table():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=120).round(3)
    return pd.DataFrame(
        {
            "site": SITES,
            "dose": np.where(rng.random(120) < 0.1, np.nan, dose),
            "pulse": rng.normal(70, 9, 120).round(2),
            "ward": rng.choice(["east", "west"], 120),
            "ill": rng.choice(["no", "yes"], 120),
        }
    )


def saved(frame, path, **fields):
    frame.to_csv(path, index=False)
    return {"data.name": str(path), "data.target": "ill"} | fields


@pytest.mark.parametrize(
    "value, names, expected",
    [
        ("b, a,b", "abc", ["b", "a"]),
        ("1", "012", ["1"]),
        ("0", "012", ["0"]),
        ("0", "abc", []),
        ("0.5", ["0.5", "1.5"], ["0.5"]),
        ("Ulm, Ost", ["Ulm, Ost", "Ulm"], ["Ulm, Ost"]),
        ('"Ulm, Ost",Aue', ["Ulm, Ost", "Ulm", "Aue"], ["Ulm, Ost", "Aue"]),
    ],
)
def test_ids_are_read_as_the_data_spells_them(value, names, expected):
    assert unseen.choose(value, list(names)) == expected


def test_a_share_is_rounded_takes_at_least_one_and_grows_by_adding():
    names = list("abcdefghij")
    few, some, more = (unseen.choose(share, names) for share in ("0.01", "0.25", "0.5"))
    assert (len(few), len(some), len(more)) == (1, 3, 5)
    assert set(few) < set(some) < set(more)


@pytest.mark.parametrize(
    "value, message",
    [("a,x", "names 'x', which is no client"), ("20%", "such as 0.2"), ("a,b", "leaves no client")],
)
def test_a_wrong_value_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        unseen.choose(value, ["a", "b"])


@pytest.mark.parametrize(
    "value, text",
    [(0.2, "0.2"), (3, "3"), (0.0, ""), ([7, "a,b"], '7,"a,b"'), (np.arange(2), "0,1")],
)
def test_python_may_assign_a_number_or_a_list(value, text):
    config = experiment.default_config()
    config.partition.unseen = value
    assert config.partition.unseen == text
    assert with_changes({}, {"partition.unseen": value}).partition.unseen == text


@pytest.mark.parametrize("value", ["c", "0.25"])
def test_a_table_trains_as_if_their_rows_were_not_in_it(tmp_path, value):
    frame, fields = table(), {"data.client_feature": "site", "data.validation_fraction": 0.2}
    (name,) = unseen.choose(value, list("abcd"))
    theirs = frame.site == name
    without = what_trains(saved(frame[~theirs], tmp_path / "without.csv", **fields))
    frame.loc[theirs, "pulse"] = np.where(np.arange(30) < 5, np.nan, 500 + np.arange(30))
    frame.loc[theirs, "ward"] = "north"
    frame.loc[frame.index[theirs][-3:], "ill"] = "perhaps"
    fields = saved(frame, tmp_path / "all.csv", **fields, **{"partition.unseen": value})
    assert what_trains(fields) == without

    found = run_data(fields)[1]
    (own,), (tested,) = found.unseen.own, found.unseen.tested
    assert found.unseen.names == (name,)
    assert sorted([*own, *tested]) == list(range(27)) and len(own) in (13, 14)
    # Their gaps are filled as a new row's are, after the validation rows have left.
    expected = data.encode(frame[theirs][:27], found.encoding)
    np.testing.assert_allclose(found.unseen.examples.x, expected, rtol=1e-6)


def test_a_patient_of_theirs_is_either_adapted_to_or_scored(tmp_path):
    frame = table().assign(patient_id=np.arange(120) // 3)
    fields = {"data.client_feature": "site", "partition.unseen": "a"}
    found = run_data(saved(frame, tmp_path / "t.csv", **fields))[1].unseen
    assert len(found.own[0]) == 15 and not set(found.own[0] // 3) & set(found.tested[0] // 3)


@pytest.mark.parametrize("has_test", [False, True])
def test_arrays_train_as_if_their_examples_were_not_in_them(has_test):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, (120, 4, 4)), rng.integers(1, 4, 120)
    owners, is_test = np.repeat([3, 7, 10, 11], 30), (np.arange(120) % 5 == 0) & has_test
    x[owners == 7] *= 9  # They would make all the images floats,
    y[30:33] = 0  # and add an output before the others.

    def dataset(rows):
        train, test = ([a[rows & part] for a in (x, y, owners)] for part in (~is_test, is_test))
        test = test if has_test else [None] * 3
        return data.from_arrays(*train[:2], *test[:2], train[2], test[2])

    fields, everyone = {"privacy.clip_norm": 1.0}, dataset(owners > 0)
    assert what_trains(fields | {"partition.unseen": 7}, everyone) == what_trains(
        fields, dataset(owners != 7)
    )
    found = run_data({"partition.unseen": 7}, everyone)[1].unseen
    order = np.argsort(is_test[33:60], kind="stable") + 33
    np.testing.assert_array_equal(found.examples.x[..., 0], x[order])
    np.testing.assert_array_equal(found.examples.y, y[order] - 1)
    assert len(found.tested[0]) in ((5,) if has_test else (13, 14))


def test_their_characters_are_not_in_the_vocabulary(tmp_path):
    frame = pd.DataFrame({"site": list("abc"), "ill": ["abab " * 9, "xaxb " * 9, "bcbc " * 9]})
    fields = {"data.client_feature": "site", "task.kind": "next_token", "data.sequence_length": 8}
    without = what_trains(saved(frame[frame.site != "b"], tmp_path / "without.csv", **fields))
    fields = saved(frame, tmp_path / "all.csv", **fields, **{"partition.unseen": "b"})
    assert what_trains(fields) == without
    found = run_data(fields)[1]
    assert [found.class_names[i] for i in found.unseen.examples.x[0, :2]] == ["<unknown>", "a"]


@pytest.mark.parametrize("target", ["ill", "pulse"])
def test_nothing_is_fitted_to_the_unseen_clients_of_a_made_partition(tmp_path, target):
    frame = (
        table().drop(columns="site").assign(weight=np.random.default_rng(1).permutation(120) / 7)
    )
    fields = {"partition.kind": "iid", "partition.unseen": 0.3, "data.validation_fraction": 0.2}
    fields = saved(frame, tmp_path / "t.csv", **fields) | {"data.target": target}
    before, found = what_trains(fields), run_data(fields)[1]
    assert len(found.clients) == 7 and found.unseen.names == ("7", "8", "9")

    weights = found.unseen.examples.x[np.concatenate(found.unseen.own), -1]
    theirs = frame.weight.astype("f4").isin(weights)
    assert theirs.sum() == len(found.train.y) - len(found.seen) > 0
    frame.loc[theirs, "ward"], frame.loc[theirs, "dose"] = "north", 90.0
    frame.loc[theirs, "pulse"] += 40
    frame.to_csv(fields["data.name"], index=False)
    assert what_trains(fields) == before


def test_a_data_set_that_was_built_by_hand_loses_them_too():
    x, y = np.arange(120.0)[:, None], np.arange(120) % 2
    dataset = dataclasses.replace(data.from_arrays(x, y, client_train=SITES))
    found = run_data({"partition.unseen": "d"}, dataset)[1]
    assert max(found.train.x.max(), found.held_out["test"].x.max()) == 89
    assert sorted(found.unseen.examples.x[:, 0]) == list(range(90, 120))


def test_clients_that_a_data_set_has_set_apart_do_not_come_back_to_train():
    x, owners = np.random.default_rng(0).normal(size=(60, 3)), list("abc") * 20
    dataset = data.from_arrays(x, np.arange(60) % 2, client_train=owners, unseen="c")
    with pytest.raises(InputError, match=r"name these in partition\.unseen: c"):
        run_data({}, dataset)
    assert run_data({"partition.unseen": "c"}, dataset)[1].client_names == ("a", "b")


def test_numbered_clients_have_no_ids():
    with pytest.raises(InputError, match="have no ids"):
        run_data({"partition.unseen": "3"})
