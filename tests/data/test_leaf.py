"""LEAF's JSON folders."""

import json

import numpy as np
import pytest

from normfed import data
from normfed.config.rules import Rules
from normfed.data import limits
from normfed.errors import InputError

X = np.random.default_rng(0).random((7, 784)).round(2)
Y = np.array([3, 61, 3, 10, 61, 3, 10])


def write(path, **users):
    path.parent.mkdir(parents=True, exist_ok=True)
    counts = [len(own["y"]) for own in users.values()]
    path.write_text(json.dumps({"users": [*users], "num_samples": counts, "user_data": users}))


def images(*rows):
    return {"x": X[[*rows]].tolist(), "y": Y[[*rows]].tolist()}


def windows(*texts, length=3):
    spans = [text[i : i + length + 1] for text in texts for i in range(len(text) - length)]
    return {"x": [span[:-1] for span in spans], "y": [span[-1] for span in spans]}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/all_data_{}_train_9.json", "test/all_data_0_test_9.json"),
        ("data/train/{}.json", "data/test/0.json"),
        ("femnist/data/train/{}.json", "femnist/data/test/0.json"),
        ("train_{}.json", "test.json"),
    ],
)
def test_femnist_has_its_writers_as_clients(tmp_path, train, test):
    write(tmp_path / train.format(0), f7=images(2), f2=images(0, 1), idle=images())
    write(tmp_path / train.format(1), f9=images(3, 4))
    write(tmp_path / test, f9=images(6), f2=images(5))
    for _ in range(2):  # The second load comes from the cache.
        dataset = data.load(tmp_path)
        x = np.concatenate([dataset.train.x, dataset.test.x])
        np.testing.assert_array_equal(x, X.reshape(7, 28, 28, 1).astype("f4"), strict=True)
        assert (dataset.class_names, dataset.inputs) == (("3", "10", "61"), "pixels")
        assert dataset.client_names == ("f2", "f7", "f9")
        assert dataset.train.y.tolist() == [0, 2, 0, 1, 2]
        assert [s.client.tolist() for s in (dataset.train, dataset.test)] == [
            [0, 0, 1, 2, 2],
            [0, 2],
        ]


def test_rows_of_features_without_a_split(tmp_path):
    own = {"x": [[i, 1] for i in range(5)], "y": [0, 1, 0, 1, 0]}
    write(tmp_path / "data/all_data/data.json", a=own, b=own)
    for path in tmp_path, tmp_path / "data/all_data/data.json":
        dataset = data.load(path)
        assert (dataset.inputs, dataset.test.client.tolist()) == ("table", [0, 1])


def test_shakespeares_windows_become_each_roles_text_once(tmp_path):
    write(tmp_path / "train/a.json", LEAR=windows("blow winds"), FOOL=windows("   hey", "   ho"))
    write(tmp_path / "test/a.json", LEAR=windows("bird"))
    dataset = data.load(tmp_path, labels="tokens", sequence_length=5)
    names = np.array(["_", *dataset.class_names[1:]])
    assert ["".join(row) for row in names[dataset.train.y]] == ["hey__", "ho___", "low w", "inds_"]
    assert ["".join(row) for row in names[dataset.test.x]] == ["bi<unknown>__"]
    assert (dataset.client_names, dataset.train.client.tolist()) == (("FOOL", "LEAR"), [0, 0, 1, 1])


def test_public_files_decide_the_vocabulary_and_the_classes(tmp_path):
    write(text := tmp_path / "text.json", LEAR=windows("blow winds"), FOOL=windows("sow §§ low"))
    write(public := tmp_path / "public.json", X=windows("blow winds z"))
    dataset = data.load(text, public=public)
    assert dataset.class_names == ("<pad>", *" bdilnoswz", "<unknown>")
    write(digits := tmp_path / "digits.json", a=images(0, 1, 2, 3, 4))
    write(public, b=images(5, 4))
    dataset = data.load(digits, public=public)
    assert dataset.class_names == ("3", "61") and len(dataset.public.y) == 2
    assert sorted([*dataset.train.y, *dataset.test.y]) == [0, 0, 1, 1]


def test_overlapping_windows_in_no_order_are_refused(tmp_path):
    own = windows("blow winds and crack your cheeks", length=8)
    write(tmp_path / "all.json", LEAR={k: v[::-1] for k, v in own.items()})
    with pytest.raises(InputError, match="overlap and are out of order"):
        data.load(tmp_path)
    assert data.load(tmp_path, rules=Rules(keep_copies_together=False)).labels == "tokens"
    write(tmp_path / "all.json", LEAR={k: v[::9] for k, v in own.items()})
    assert data.load(tmp_path).labels == "tokens"


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        ("1", "9" * 30, "label that is too large"),
        ("1", "[" + "9" * 30 + "]", "label that is too large"),
        ("1", '"' + "9" * 5000 + '"', "label of 5,000 characters"),
        ("1", "9" * 5000, "thousands of digits"),
        ("1", "1e999", "y_train holds inf"),
        ("9" * 400, "1", "number in x that is too large"),
        ("1e300", "1", "non-finite"),
    ],
    ids=range(7),
)
def test_huge_values_get_one_line(tmp_path, x, y, cause):
    content = '{"user_data": {"a": {"x": [[0], [2], [X]], "y": [0, 1, Y]}}}'
    (path := tmp_path / "a.json").write_text(content.replace("X", x).replace("Y", y))
    with pytest.raises(InputError, match=cause) as refusal:
        data.load(path)
    assert len(str(refusal.value)) < 300


def test_counts_and_the_size_of_a_label_take_no_memory(tmp_path):
    own = {"x": [[i] for i in range(6)], "y": [0, 10**18] * 3}
    content = {"users": ["a"], "num_samples": [10**400], "user_data": {"a": own}}
    (path := tmp_path / "a.json").write_text(json.dumps(content))
    assert data.load(path).class_names == ("0", str(10**18))


def test_rows_far_from_zero_and_continuous_targets(tmp_path):
    own = {"x": [[1_750_000_000 + i] for i in range(30)], "y": [47.3 + i for i in range(30)]}
    write(tmp_path / "a.json", a=own)
    dataset = data.load(tmp_path / "a.json")
    assert dataset.labels == "numbers"
    np.testing.assert_allclose(np.diff(dataset.train.x[:, 0]), np.diff(dataset.train.y[:, 0]), 1e-4)


@pytest.mark.parametrize(
    ("user", "labels", "cause"),
    [
        (windows("blow winds"), "classes", "task.kind=next_token"),
        (images(0, 1), "tokens", "no windows of text"),
        ({"x": [[1], [2]], "y": [0]}, "classes", "'a' in .* lists x and y of one length"),
        ({"x": [[1], [2, 3]], "y": [0, 1]}, "classes", "not rows of numbers"),
        ({"x": ["1.jpg", "2.jpg"], "y": [0, 1]}, "classes", "not rows of numbers"),
        ({"x": [[1], [2]], "y": [0, None]}, "classes", "missing values"),
        (images(), "classes", "No user"),
    ],
)
def test_unusable_users(tmp_path, user, labels, cause):
    write(tmp_path / "train/a.json", a=user)
    with pytest.raises(InputError, match=cause):
        data.load(tmp_path, labels=labels)


def test_truncated_and_oversized_files(tmp_path, monkeypatch):
    write(path := tmp_path / "train/a.json", a=images(0, 1))
    path.write_text(path.read_text()[:-9])
    with pytest.raises(InputError, match=r"a\.json is truncated"):
        data.load(tmp_path)
    monkeypatch.setattr(limits, "MAX_BYTES", 2**15)
    with pytest.raises(InputError, match="the limit"):
        data.load(tmp_path)
