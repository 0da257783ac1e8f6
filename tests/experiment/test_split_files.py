"""`partition.file`, and the `split.json` that every run writes."""

import json

import numpy as np
import pandas as pd
import pytest

from normfed import data
from normfed.config.choices import Source, as_choices, with_changes
from normfed.errors import InputError
from normfed.experiment import plan
from normfed.experiment.build import Materials
from normfed.experiment.data import divide
from normfed.workdir import files, partition
from tests.experiment import tiny

# The first value of each example is its place in the source.
X = np.c_[np.arange(60.0), np.random.default_rng(0).normal(size=(60, 2))]
Y, OWNERS = np.arange(60) % 2, np.array(["bo", "ann", "cy"] * 20)
WITH_TEST = data.from_arrays(X, Y, X[:10] + 100, Y[:10])
PAPER = {"site 10": list(range(59, 30, -1)), "Zürich": [0, 2, 4, *range(5, 20)], "none": []}


def save(folder, content):
    path = folder / "split.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(path)


def divided(changes, dataset=None):
    materials = Materials(dataset=dataset)
    settings = tiny.settings(with_changes({}, changes), dataset=dataset)
    return divide(settings, materials.dataset(settings))


def places(split, indices=slice(None)):
    return split.x[indices, 0].round().astype(int).tolist()


def by_name(found):
    return {
        n: places(found.train, own)
        for n, own in zip(found.client_names, found.clients, strict=True)
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_the_clients_are_those_of_the_file(encoding, tmp_path):
    text = json.dumps(PAPER, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    path = save(tmp_path, text.replace("59", "59.0").encode(encoding))
    found = divided({"partition.file": path}, WITH_TEST)
    assert by_name(found) == {name: sorted(own) for name, own in PAPER.items()}


def test_examples_that_are_held_out_leave_their_clients_and_move_no_other(tmp_path):
    changes = {"partition.file": save(tmp_path, PAPER), "data.validation_fraction": 0.2}
    found = divided(changes, data.from_arrays(X, Y))
    test, validation = found.held_out.values()
    for name, tested in zip(found.client_names, found.roster.test_sets, strict=True):
        assert by_name(found)[name] == sorted({*PAPER[name]} - {*places(test), *places(validation)})
        assert places(test, tested) == sorted({*PAPER[name]} & {*places(test)})
    for i, own in found.validation_sets.items():
        assert places(validation, own) == sorted(
            {*PAPER[found.client_names[i]]} & {*places(validation)}
        )
    assert len(found.validation_sets) == 2


def test_a_tables_rows_count_whether_or_not_they_have_a_target(tmp_path):
    table = pd.DataFrame({"a": X[:, 0] + 0.25 * X[:, 1].clip(-1, 1), "y": np.where(Y, "p", "q")})
    table.loc[[2, 7, 59], "y"] = None
    (tmp_path / "a.csv").write_text("A title\n" + table.to_csv(index=False))
    source = {"data.name": str(tmp_path / "a.csv"), "data.target": "y"}
    found = divided(source | {"partition.file": save(tmp_path, PAPER)})
    gone = {2, 7, 59, *places(found.held_out["test"])}
    assert by_name(found) == {name: sorted({*own} - gone) for name, own in PAPER.items()}


def test_leafs_examples_count_in_the_order_of_its_file(tmp_path):
    users = {n: {"x": X[i : i + 30].tolist(), "y": [0, 1] * 15} for n, i in [("z", 0), ("a", 30)]}
    (tmp_path / "leaf.json").write_text(json.dumps({"user_data": users}))
    changes = {"data.name": str(tmp_path / "leaf.json"), "partition.file": save(tmp_path, PAPER)}
    found = divided(changes)
    gone = {*places(found.held_out["test"])}
    assert by_name(found) == {name: sorted({*own} - gone) for name, own in PAPER.items()}


NATURAL = data.from_arrays(X, Y, client_train=OWNERS)
TEXT = data.tokens.from_texts([("to be or not " * 9, i) for i in range(3)], [], tuple("abc"), 8)


@pytest.mark.parametrize(
    ("dataset", "made", "shared"),
    [
        (NATURAL, {}, {}),
        (NATURAL, {}, {"partition.unseen": "bo"}),
        (NATURAL, {}, {"partition.unseen": "0.3"}),
        (NATURAL, {}, {"partition.centralized": True}),
        (NATURAL, {"partition.kind": "dirichlet", "partition.num_clients": 12}, {}),
        (WITH_TEST, {"partition.kind": "iid"}, {"partition.unseen": "0.2"}),
        (WITH_TEST, {"partition.examples_per_class": 2}, {}),
        (TEXT, {}, {"partition.unseen": "a"}),
    ],
)
def test_a_runs_own_file_gives_its_data_again(dataset, made, shared, tmp_path):
    shared = shared | {"data.validation_fraction": 0.2}
    first = divided(made | shared, dataset)
    partition.write_split(files.as_path(tmp_path), first.listing)
    listing = json.loads((tmp_path / "split.json").read_text())
    again = divided(
        shared | {"partition.file": save(tmp_path, dict(sorted(listing.items())))}, dataset
    )
    for name in "train", "held_out", "clients", "test_sets", "roster", "unseen", "listing":
        np.testing.assert_equal(getattr(again, name), getattr(first, name), name)


def test_a_files_client_can_be_unseen_and_is_then_not_tuned_on(tmp_path):
    changes = {"partition.file": save(tmp_path, PAPER), "data.validation_fraction": 0.3}
    found = divided(changes | {"partition.unseen": "site 10"}, WITH_TEST)
    assert (found.unseen.names, found.client_names) == (("site 10",), ("Zürich", "none"))
    used = places(found.fitted_to) + places(found.held_out["validation"])
    assert used and not {*used} & {*PAPER["site 10"]}


@pytest.mark.parametrize("dataset", [NATURAL, data.from_arrays(X, Y)])
def test_a_files_unseen_client_leaves_the_test_split(dataset, tmp_path):
    listing = {name: np.flatnonzero(name == OWNERS).tolist() for name in ("ann", "bo", "cy")}
    found = divided({"partition.file": save(tmp_path, listing), "partition.unseen": "bo"}, dataset)
    test, held = found.held_out["test"], {*places(dataset.test)}
    assert places(test) == sorted(held - {*listing["bo"]}) != sorted(held)
    for name, tested in zip(found.client_names, found.roster.test_sets, strict=True):
        assert places(test, tested) == sorted(held & {*listing[name]})


def test_moving_an_example_leaves_the_datas_clients_their_test_sets(tmp_path):
    found = divided({}, NATURAL)
    listing = {name: rows.tolist() for name, rows in found.listing.items()}
    listing["bo"].append(listing["ann"].pop())
    moved = divided({"partition.file": save(tmp_path, listing)}, NATURAL)
    assert moved.roster.sizes != found.roster.sizes
    assert list(map(list, moved.roster.test_sets)) == list(map(list, found.roster.test_sets))

    # Clients that only share the data's names have nothing to do with its test examples.
    listing["ann"], listing["cy"] = listing["cy"], listing["ann"]
    others = divided({"partition.file": save(tmp_path, listing)}, NATURAL)
    assert [len(each) for each in others.roster.test_sets] == [100] * 3


def test_the_labels_of_a_files_unseen_client_do_not_choose_the_headline(tmp_path):
    path = save(tmp_path, {"a": list(range(20)), "b": list(range(20, 60))})
    config = with_changes({}, {"partition.file": path, "partition.unseen": "b"})
    for theirs in Y[20:], np.zeros(40, int):
        dataset = data.from_arrays(X, np.r_[0, 0, [1] * 18, theirs], X[:10] + 100, Y[:10])
        assert tiny.settings(config, dataset=dataset).evaluation.headline == "auroc"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": [0], "b": [1, 61, 99]}, "'b' has the index 61, .* 0 to 59"),
        ({"a": [1], "b": [60]}, "'b' has the index 60, .* from 1, subtract 1"),
        ({"a": [0, -1]}, "'a' has -1 as an index"),
        ({"a": [0, 1.5]}, "'a' has 1.5 as an index"),
        ({"a": [True]}, "'a' has true as an index"),
        ({"a": ["3"]}, "'a' has \"3\" as an index"),
        ({"a": [[1]]}, r"'a' has \[1\] as an index"),
        ({"a": [10**30]}, "'a' has 10+ as an index"),
        ({"a": [3, 1, 3]}, "index 3 to the client 'a' twice"),
        ({"a": [3], "b": [1], "c": [3]}, "index 3 to both 'a' and 'c'"),
        (b'{"a": [0], "a ": [1]}', "names the client 'a' twice"),
        ({" ": [0]}, "without a name"),
        ({"a": {"train": [0]}}, "'a' has no list of indices"),
        ({"a": []}, "lists no training example"),
        ({"a": list(range(48))}, "seems to count the 48 examples that are left"),
        ([[0], [1]], "must be an object"),
        ({}, "must be an object"),
        (b'{"a": [0,', "is not JSON"),
        (b"\x89PNG\x00\xff\x81", "is not JSON"),
        (b"", "is not JSON"),
    ],
)
def test_a_wrong_file_is_refused_by_client_and_index(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        divided({"partition.file": save(tmp_path, content)}, NATURAL)


def test_the_kind_and_the_file_go_together(tmp_path):
    def planned(preset, flags):
        chosen = as_choices(preset, Source.FILE) | as_choices(flags, Source.FLAG)
        return plan.plan(chosen, plan.Design(), Materials(), files.as_path(tmp_path))[0].settings

    file = {"partition.file": save(tmp_path, PAPER)}
    assert (
        planned({"partition.kind": "iid", "partition.num_clients": 3}, file).partition.kind
        == "file"
    )
    with pytest.raises(InputError, match=r"partition\.file is set.* no effect"):
        planned({}, file | {"partition.kind": "iid"})
    with pytest.raises(InputError, match=r"needs partition\.file"):
        divided({"partition.kind": "file"})
    with pytest.raises(InputError, match=r"Cannot read partition\.file='lost\.json'"):
        divided({"partition.file": "lost.json"})


@pytest.mark.slow
def test_a_run_from_its_file_is_the_same_and_notices_a_change(tmp_path):
    shared = {"data.validation_fraction": 0.1}
    tiny.run(tmp_path / "first", shared)
    listing = json.loads((tmp_path / "first/split.json").read_text())
    changes = shared | {"partition.kind": "file", "partition.num_clients": None}
    tiny.run(tmp_path / "again", changes | {"partition.file": save(tmp_path, listing), "rounds": 2})
    listing["0"].append(listing["1"].pop())
    with pytest.raises(InputError, match=r"different content in partition\.file"):
        tiny.run(tmp_path / "again", changes | {"partition.file": save(tmp_path, listing)})
    tiny.run(tmp_path / "again", changes | {"partition.file": str(tmp_path / "first/split.json")})
    tiny.assert_same_run(tmp_path / "first", tmp_path / "again")
