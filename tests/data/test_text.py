"""Text and token ids, and the other targets that are not classes."""

import json

import numpy as np
import pytest

from normfed import data
from normfed.config.rules import Rules
from normfed.errors import InputError


def spelled(dataset, ids):
    names = ["_", *dataset.class_names[1:-1], "*"]
    return ["".join(names[i] for i in row) for row in ids]


def load_text(path, content, **options):
    path.write_bytes(content.encode())
    return data.load(path, **{"target": "text", "labels": "tokens", "sequence_length": 4} | options)


def test_each_clients_text_is_cut_into_rows_and_its_last_fifth_is_held_out(tmp_path):
    content = "who,text\nb,abcde\na,NA\nb,\nb,fghij\na,?\n"
    dataset = load_text(tmp_path / "t.csv", content, client_feature="who")
    train, test, _ = dataset
    assert spelled(dataset, train.x) == ["NA__", "abcd", "e fg"]
    assert spelled(dataset, train.y) == ["A __", "bcde", " fgh"]
    # Only the test text has the characters ?, i and j.
    assert spelled(dataset, test.x) == [" ___", "h*__"]
    assert spelled(dataset, test.y) == ["*___", "**__"]
    assert (train.client.tolist(), test.client.tolist()) == ([0, 1, 1], [0, 1])
    assert (dataset.inputs, dataset.num_classes, train.x.dtype) == ("tokens", 13, np.int32)

    encoding = json.loads(json.dumps(dataset.encoding))
    np.testing.assert_array_equal(data.encode(["NA", "abcd"], encoding), train.x[:2], strict=True)
    assert spelled(dataset, data.encode("az", encoding)) == ["a*__"]
    for text, cause in [([], "x is empty"), ("abcde", "5 characters")]:
        with pytest.raises(InputError, match=cause):
            data.encode(text, encoding)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('n\ttext\n1\t"Go, now" he said\n2\t"Why\n3\tno\n', '"Go, now" he said "Why no'),
        ('n\ttext\n1\t"say ""hi"""\n', 'say "hi"'),
        ('n,text\r\n1,"one,\r\ntwo"\r\n2,cafe\u0301\r\n', "one,\ntwo café"),
    ],
)
def test_quotes_and_line_ends_in_text(tmp_path, content, text):
    (tmp_path / "test.csv").write_text("n,text\n1,no\n")
    (tmp_path / "train.csv").write_bytes(content.encode())
    dataset = data.load(tmp_path, target="text", labels="tokens", sequence_length=40)
    assert "".join(spelled(dataset, dataset.train.y)).replace("_", "") == text[1:]


def test_only_training_or_public_text_decides_the_vocabulary(tmp_path):
    folder, options = tmp_path / "own", {"target": "text", "labels": "tokens"}
    folder.mkdir()
    for path, text in ("own/train", "abcd"), ("own/test", "a!b"), ("public", "cba"):
        (tmp_path / f"{path}.csv").write_text(f"text\n{text}\n")
    assert data.load(folder, **options).class_names == ("<pad>", *"abcd", "<unknown>")
    private = data.load(folder, public=tmp_path / "public.csv", **options)
    assert private.class_names == ("<pad>", *"abc", "<unknown>")
    assert (private.train.y[0, :4].tolist(), private.public.y[0, :3].tolist()) == (
        [2, 3, 4, 0],
        [2, 1, 0],
    )
    everything = data.load(folder, rules=Rules(vocabulary_from_training=False), **options)
    assert everything.class_names == ("<pad>", *"!abcd")
    with pytest.raises(InputError, match="'z' is not in the vocabulary"):
        data.encode("az", everything.encoding)


def test_an_archive_brings_its_own_ids_and_they_are_never_scaled(tmp_path):
    rows = np.array([[5, 6, 7, 0], [0, 0, 8, 9], [1, 2, 3, 4], [4, 3, 0, 0]], np.uint8)
    np.savez(tmp_path / "ids.npz", x_train=rows, client_train=[0, 1, 1, 0])
    dataset = data.load(tmp_path / "ids.npz", labels="tokens")
    assert (dataset.train.x.tolist(), dataset.train.y.tolist()) == (
        [[5, 6, 0], [0, 0, 8]],
        [[6, 7, 0], [0, 0, 9]],
    )
    assert (dataset.test.y.tolist(), dataset.num_classes) == ([[2, 3, 4], [3, 0, 0]], 10)
    scaled = data.scale(dataset.train.x, data.fit_scaling(dataset.train.x, inputs=dataset.inputs))
    np.testing.assert_array_equal(scaled, dataset.train.x, strict=True)
    with pytest.raises(InputError, match="cannot apply to token ids"):
        data.fit_scaling(dataset.train.x, "standard", inputs="tokens")
    with pytest.raises(InputError, match="its own rows of 4"):
        data.load(tmp_path / "ids.npz", labels="tokens", sequence_length=9)


def test_one_target_for_each_row_follows_its_last_token():
    x = [[1, 2, 0], [3, 4, 5]]
    dataset = data.from_arrays(x, [7, 8], x, [7, 8], labels="tokens")
    assert dataset.train.y.tolist() == [[2, 7, 0], [4, 5, 8]]


def test_ids_with_classes_are_tokens_by_their_name(tmp_path):
    x, y = np.arange(40).reshape(10, 4), np.arange(10) % 2
    np.savez(tmp_path / "named.npz", tokens_train=x, y_train=y)
    assert data.load(tmp_path / "named.npz").inputs == "tokens"
    assert data.from_arrays(x, y).inputs == "table"


def test_other_targets_keep_their_values():
    x, y = np.arange(200, dtype=np.uint8).reshape(100, 2), np.arange(100) * 3
    numbers = data.from_arrays(x, y, labels="numbers")
    assert (numbers.inputs, numbers.num_classes, len(numbers.test.y)) == ("table", 1, 20)
    np.testing.assert_array_equal(numbers.train.y, 1.5 * numbers.train.x[:, :1], strict=True)
    flags = data.from_arrays(x, x % 3 == 0, labels="flags")
    np.testing.assert_array_equal(flags.test.y, flags.test.x % 3 == 0)
    images = x.reshape(50, 2, 2)
    masks = data.from_arrays(images, images % 3, labels="arrays")
    assert (masks.inputs, masks.num_classes) == ("pixels", 3)
    np.testing.assert_array_equal(masks.train.y, masks.train.x[..., 0] % 3)
    assert data.from_arrays(x, y, x, y).labels == "numbers"


@pytest.mark.parametrize(
    ("x", "y", "labels", "cause"),
    [
        ([[1, 0, 2, 3]] * 2, None, "tokens", "add 1 to every id"),
        ([[1, -1]] * 2, None, "tokens", "from 1 to below"),
        ([[1, 10**9]] * 2, None, "tokens", "from 1 to below"),
        ([[1.5, 2]] * 2, None, "tokens", "whole numbers"),
        ([1, 2, 3], None, "tokens", "rows of at least two"),
        ([[1, 2]] * 2, [[1, 2, 3]] * 2, "tokens", "for each row or for each position"),
        ([[1, 2]] * 2, None, "numbers", "no y_train"),
        ([[1, 2]] * 2, [1, np.nan], "numbers", "non-finite"),
        ([[1, 2]] * 2, ["a", "b"], "numbers", "needs numbers"),
        ([[1, 2]] * 2, [0, 2], "flags", "a 0 or a 1"),
        ([[1, 2]] * 2, [0.5, 2], "classes", "task.kind=regression"),
        ([[1, 2]] * 2, [0, 1], "words", "not one of"),
    ],
)
def test_bad_targets_are_refused(x, y, labels, cause):
    with pytest.raises(InputError, match=cause):
        data.from_arrays(x, y, labels=labels)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"labels": "numbers"}, "a class for each example"), ({"target": "a"}, "for tables only")],
)
@pytest.mark.parametrize("name", ["digits", "mnist"])
def test_sources_of_classes_refuse_other_targets(name, options, cause):
    with pytest.raises(InputError, match=cause):
        data.load(name, **options)
