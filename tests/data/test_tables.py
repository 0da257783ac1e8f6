"""How a table's columns become features, targets and clients."""

import dataclasses
import json
import logging

import numpy as np
import pandas as pd
import pytest

from normfed import data
from normfed.errors import InputError

TRAIN = """\
site,age,colour,dose,same,ill
a,10,red,,7,yes
a,20,blue,1.5,7,no
b,40,,2.5,7,yes
b,30,red,8,7,no
"""
TEST = """\
ILL,Site,Age,Colour,Dose,Same
no,a,,green,100,9
yes,b,1000,Blue,?,7
"""


@pytest.fixture
def pair(tmp_path):
    (tmp_path / "train.csv").write_text(TRAIN)
    (tmp_path / "test.csv").write_text(TEST)
    return tmp_path


@pytest.fixture
def load(tmp_path):
    """Loads the given columns, beside a feature `x` and a class `y` unless they are among them."""

    def load(columns, **options):
        rows = np.arange(len(next(iter(columns.values()))))
        frame = pd.DataFrame({"x": rows % 7 / 2, "y": rows % 2} | columns)
        frame.to_csv(tmp_path / "table.csv", index=False)
        return data.load(tmp_path / "table.csv", **{"target": "y"} | options)

    return load


def both(dataset, field):
    return np.concatenate([getattr(split, field) for split in (dataset.train, dataset.test)])


def test_columns_are_encoded_from_the_training_rows_alone(pair, caplog):
    caplog.set_level(logging.INFO, "absl")
    dataset = data.load(pair, target="ill", client_feature="site")
    # The features are age; blue, red and a gap; dose and a gap.
    assert dataset.train.x.tolist() == [
        [10, 0, 1, 0, 2.5, 1],
        [20, 1, 0, 0, 1.5, 0],
        [40, 0, 0, 1, 2.5, 0],
        [30, 0, 1, 0, 8, 0],
    ]
    assert dataset.test.x.tolist() == [[25, 0, 0, 0, 100, 0], [1000, 1, 0, 0, 2.5, 1]]
    assert (dataset.train.y.tolist(), dataset.test.y.tolist()) == ([1, 0, 1, 0], [0, 1])
    assert (dataset.class_names, dataset.client_names) == (("no", "yes"), ("a", "b"))
    assert (dataset.inputs, dataset.train.x.dtype) == ("table", np.float32)
    assert dataset.test.client.tolist() == [0, 1]
    for line in [
        "'age': numbers from 10 to 40.",
        "'colour': 2 categories (blue, red); 1 gaps",
        "filled with the median, 2.5",
        "'same': left out",
        "'site': 2 clients",
    ]:
        assert line in caplog.text


def test_new_rows_are_encoded_alike_from_plain_data(pair):
    dataset = data.load(pair, target="ill", client_feature="site")
    encoding = json.loads(json.dumps(dataset.encoding))
    (pair / "new.csv").write_text("dose;colour;age\n1,5;blue;20\n")
    for raw, expected in [
        (pair / "test.csv", dataset.test.x),
        (pd.read_csv(pair / "train.csv"), dataset.train.x),
        (pair / "new.csv", dataset.train.x[1:2]),
        ({"Age": 10, "colour": "RED", "dose": None}, dataset.train.x[:1]),
    ]:
        np.testing.assert_array_equal(data.encode(raw, encoding), expected, strict=True)
    with pytest.raises(InputError, match=r"'dose' is not a column.*age, colour"):
        data.encode([{"age": 1, "colour": "red"}], encoding)
    with pytest.raises(InputError, match="'old' in the column 'age'"):
        data.encode([{"age": "old", "colour": "red", "dose": 1}], encoding)


def test_a_new_category_sets_no_feature_and_gets_a_warning(pair, caplog):
    encoding = data.load(pair, target="ill", client_feature="site").encoding
    x = data.encode({"age": 5, "colour": "pink", "dose": 1}, encoding)
    assert x.tolist() == [[5, 0, 0, 0, 1, 0]]
    assert "set no feature: pink" in caplog.text


def test_new_dates_follow_the_trained_order_only_where_they_show_none(load):
    month_first, plain = (
        load({"a": ["1970-01-01", date] * 4}).encoding for date in ("01/13/1970", "1970-01-13")
    )
    for encoding, date, days in [
        (month_first, "01/02/1970", 1),
        (month_first, "13/02/1970", 43),
        (plain, "01.02.1970", 31),
        (plain, None, 6),
    ]:
        assert data.encode({"a": date, "x": 0}, encoding)[0, 0] == days
    with pytest.raises(InputError, match="day or the month"):
        data.encode({"a": "01/02/1970", "x": 0}, plain)


def test_two_tables_keep_their_rows_apart(tmp_path):
    (tmp_path / "train.csv").write_text("a,y\n13/01/1970,p\n1970-01-03,q\n")
    (tmp_path / "test.csv").write_text("a,y\n1970-01-05,p\n02/01/1970,q\n")
    assert both(data.load(tmp_path, target="y"), "x").tolist() == [[12], [2], [4], [1]]
    (tmp_path / "test.csv").write_text("a,y\n1970-01-05,p\n01/14/1970,q\n")
    with pytest.raises(InputError, match=r"Row 3 of test\.csv has '01/14/1970'"):
        data.load(tmp_path, target="y")


def test_validation_rows_have_no_part_in_the_filling(pair):
    dataset = data.load(pair, target="ill", client_feature="site")
    train, validation = (data.Split(*(a[k] for a in dataset.train[:3])) for k in ([0, 1, 2], [3]))
    dataset, validation = data.refill_gaps(dataclasses.replace(dataset, train=train), validation)
    assert dataset.train.x[:, 4].tolist() == [2, 1.5, 2.5]
    assert (dataset.test.x[:, 4].tolist(), validation.x[:, 4].tolist()) == ([100, 2], [8])
    assert data.encode(pair / "test.csv", dataset.encoding)[1, 4] == 2


def test_a_table_is_standardized_and_a_constant_feature_does_no_harm():
    x = np.array([[1, 0.1], [3, 0.1], [5, 0.1]], np.float32)
    scaled = data.scale(np.array([[7, 1e6]]), data.fit_scaling(x, inputs="table"))
    np.testing.assert_allclose(scaled, [[4 / np.sqrt(8 / 3), 0]], rtol=1e-6)


def test_each_client_gives_a_fifth_of_its_rows_and_of_its_classes(load):
    sizes = [1, 2, 3, 12, 50]
    dataset = load({"site": np.repeat([3, 10, 2, 7, 1], sizes)}, client_feature="site")
    assert dataset.client_names == ("1", "2", "3", "7", "10")
    assert np.bincount(dataset.test.client).tolist() == [10, 1, 0, 2, 1]
    assert np.bincount(dataset.test.y[dataset.test.client == 0]).tolist() == [5, 5]


def test_several_columns_name_a_client(load):
    columns = {"a": ["p/q", "p", "p", "P"] * 5, "b": ["r", "q/r", "NA", "NA"] * 5}
    dataset = load(columns, client_feature="A, b")
    assert dataset.client_names == ("P/NA", "p//q/r", "p/NA", "p/q//r")


def test_only_whole_client_names_that_differ_in_case_get_a_warning(load, caplog):
    load({"a": ["p", "q"] * 5, "b": ["Page", "PAGE"] * 5}, client_feature="a,b")
    assert "kept apart" not in caplog.text
    load({"b": ["Page", "PAGE"] * 5}, client_feature="b")
    assert "kept apart: PAGE, Page" in caplog.text


def test_a_few_doses_with_a_unit_are_categories(load):
    encoding = load({"a": ["5 mg", "10 mg"] * 5}).encoding
    assert encoding["columns"][0]["categories"] == ["10 mg", "5 mg"]


def test_a_whole_number_target_is_a_quantity_unless_the_task_says_otherwise(load):
    y = np.arange(300) % 30 + 100
    dataset = load({"y": y})
    assert (dataset.labels, dataset.class_names) == ("numbers", ("y",))
    assert sorted(both(dataset, "y").tolist()) == sorted(y[:, None].tolist())
    assert load({"y": y}, labels="classes").num_classes == 30


@pytest.mark.parametrize(
    ("columns", "kind"),
    [
        ({"y": 47.3 + np.arange(60) * 1.1}, "numbers"),
        ({"y": [f"{i},5" for i in range(59)] + ["unknown"]}, "numbers"),
        ({"y": np.arange(60) % 5}, "classes"),
        ({"y": ["0", "1", "2", "3+"] * 15}, "classes"),
        ({"y": ["yes", "no"] * 30, "z": [1, 1, 0] * 20}, "flags"),
        ({"y": np.arange(60) % 5, "z": [1, 1, 0] * 20}, "numbers"),
    ],
)
def test_the_targets_show_their_kind(load, columns, kind):
    assert load(columns, target=",".join(columns)).labels == kind


def test_case_counts_in_genotypes_and_not_in_short_answers(load):
    dataset = load(
        {"a": ["Aa", "AA", "aa"] * 8, "b": ["F", "m", "f", "M"] * 6, "y": ["no", "No", "YES"] * 8}
    )
    assert [len(column["categories"]) for column in dataset.encoding["columns"][:2]] == [3, 2]
    assert dataset.class_names == ("YES", "no")


def test_flags_come_from_columns_or_from_lists(load):
    columns = {"cough": ["Yes", "no", "no", "TRUE"] * 3, "fever": [1, 1.0, 0, 0] * 3}
    wide = load(columns, target="cough,fever", labels="flags")
    listed = load({"z": ["fever; cough", "fever", "", "cough"] * 3}, target="z", labels="flags")
    assert wide.class_names == listed.class_names == ("cough", "fever")
    assert sorted(both(wide, "y").tolist()) == sorted([[1, 1], [0, 1], [0, 0], [1, 0]] * 3)
    assert data.fingerprint(wide) == data.fingerprint(listed)


def test_rows_without_a_target_are_left_out_with_a_warning(load, caplog):
    dataset = load({"y": ["+", "-", "?", "", "-"] * 4})
    assert (dataset.class_names, len(both(dataset, "y"))) == (("+", "-"), 12)
    assert "8 rows without a value for y: 4, 5, 9" in caplog.text


def test_ordinary_columns_get_no_warning(load, caplog):
    load({"lipid": np.arange(40) % 9, "cost": np.random.default_rng(0).permutation(10**4)[:40]})
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_only_the_commonest_categories_become_features(load, caplog):
    dataset = load({"town": [f"t{i % 150}" for i in range(900)] + ["zurich"] * 50})
    categories = dataset.encoding["columns"][0]["categories"]
    assert (len(categories), categories[-1], dataset.train.x.shape[1]) == (100, "zurich", 101)
    assert "only the 100 most common" in caplog.text


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,250.5", "$3", "(4)", "\u22125", "1e2", "50%"], [1250.5, 3, -4, -5, 100, 0.5]),
        (["1.250,5", "3 €", "1 000", ",5"], [1250.5, 3, 1000, 0.5]),
        (["1,250", "950"], [1250, 950]),  # The column x shows that the decimal mark is a point.
        (["1970-01-02", "1970-02-01 12:00"], [1, 31.5]),
        (["13/01/1970", "01/02/1970"], [12, 31]),
        (["01/13/1970", "01/02/1970"], [12, 1]),
        (["03.01.1970", "01.02.1970"], [2, 31]),
    ],
)
def test_numbers_and_dates_as_people_write_them(load, cells, values):
    assert sorted(both(load({"a": cells * 4}), "x")[:, 0]) == sorted(values * 4)


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"a": ["1", "2", "3o", "4"]}, {}, "Row 4 has '3o' in the column 'a'"),
        ({"a": ["1.5", "2.5", "3,5", "4"]}, {}, "Row 4 has '3,5'.*decimal mark"),
        ({"x": ["1,250", "3", "4", "5"]}, {}, "Row 2 has '1,250'.*group thousands"),
        ({"a": [f"{i},5 kg" for i in range(12)]}, {}, "Row 2 has '0,5 kg'.*Move the unit"),
        ({"y": [f"{i}°C" for i in range(12)]}, {"labels": "numbers"}, "Move the unit"),
        ({"a": ["1", "inf", "3", "4"]}, {}, "Row 3 has 'inf'.*not finite"),
        ({"a": ["01/02/2024", "03/04/2024"] * 2}, {}, "day or the month.*2024-12-31"),
        ({"a": ["p", "", "p", "p"]}, {"client_feature": "a"}, "Row 3 .* needs a client"),
        ({"a": list("pqrs")}, {"client_feature": "a"}, "each client has only one"),
        ({"a": [1] * 4}, {"client_feature": "b"}, "data.client_feature='b'.*are: x, y, a"),
        ({"cost": [1] * 4}, {"target": "cots"}, "Did you mean 'cost'.*are: x, y, cost"),
        ({"a": [1] * 4}, {"target": ""}, "Set data.target.*x, y, a"),
        ({"a": [1] * 4}, {"target": "a,y", "labels": "classes"}, "several columns"),
        ({"a b": [1] * 4, "A_b": [2] * 4}, {"target": "ab"}, "could be a b or A_b"),
        ({"y": ["p"] * 4}, {}, "at least two classes"),
        ({"y": [""] * 4}, {}, "No row has a value"),
        ({"y": [f"text {i}" for i in range(30)]}, {}, "task.kind=next_token"),
        ({"y": list("pqpq")}, {"labels": "numbers"}, "'p'.*task.kind=classification"),
        ({"a": [0, 1, 2, 0]}, {"labels": "flags", "target": "a,y"}, "Row 4 has '2'"),
        ({"x": [1] * 4}, {}, "no column to predict"),
        ({"a": [1] * 4}, {"sequence_length": 9}, "data.sequence_length=9 is for text"),
        ({"a": [1] * 4}, {"channel_axis": 1}, "data.channel_axis is for arrays only"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(load, columns, options, cause):
    with pytest.raises(InputError, match=cause):
        load(columns, **options)


@pytest.mark.slow
def test_the_hospitals_match_pandas(real_data):
    path = real_data / "heart-disease.csv"
    if not path.exists():
        pytest.skip("NORMFED_TEST_DATA has no heart-disease.csv")
    dataset, frame = data.load(path, target="disease", client_feature="hospital"), pd.read_csv(path)
    assert np.bincount(both(dataset, "client")).tolist() == [*frame.groupby("hospital").size()]
    assert both(dataset, "y").sum() == (frame.disease == "yes").sum()
    assert sorted(both(dataset, "x")[:, 0]) == sorted(frame.age)
