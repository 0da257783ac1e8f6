"""No id, copy or test row tells a model what it should not know, and all rows are read alike."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

from normfed import data
from normfed.config.rules import Rules
from normfed.errors import InputError

N = 200
ROW = np.arange(N)
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(N, 3)).round(6)
OFF = Rules(screen_columns=False, keep_copies_together=False, center_before_rounding=False)


def table(**columns):
    """Noise, sorted by its label."""
    return pd.DataFrame({"u": NOISE[:, 0], "v": NOISE[:, 1], "y": ROW * 2 // N} | columns)


@pytest.fixture
def load(tmp_path):
    def load(train, test=None, public=None, **options):
        (folder := tmp_path / "own").mkdir(exist_ok=True)
        train.to_csv(folder / "train.csv", index=False)
        if test is not None:
            test.to_csv(folder / "test.csv", index=False)
        if public is not None:
            public.to_csv(options.setdefault("public", tmp_path / "public.csv"), index=False)
        return data.load(folder, **{"target": "y"} | options)

    return load


def names(dataset):
    return [column["name"] for column in dataset.encoding["columns"]]


def rows_of(split, dataset):
    """Which rows of `table` these are."""
    assert names(dataset)[-2:] == ["u", "v"]
    return np.flatnonzero(np.isin(NOISE[:, 1].astype(np.float32), split.x[:, -1]))


IDS = {
    "patient_id": ROW * 7 + ROW % 5,
    "ID": ROW + 1,
    "SubjectNo": ROW // 4,
    "patientid": [f"P{i % 50}" for i in ROW],
    "participant": ROW // 25,
    "Case number": RNG.permutation(10**4)[:N],
    "encounter_id": RNG.integers(0, 60, N),
    "X": ROW,
    "shuffled": RNG.permutation(N) + 5000,
    "tens": ROW * 10,
    "blocks": ROW // 5,
    "index": ROW % 50,
    "ref": 700_000 + np.cumsum(RNG.integers(1, 40, N)),
    "padded": [f"{i:06d}" for i in RNG.permutation(5000)[:N]],
    "tube": [f"S-{i // 4:03d}" for i in ROW],
    "who": [f"{'abcdefghij'[i % 10]} {i}x" for i in ROW],
    "entered": pd.date_range("2020-01-01", periods=N),
}
FEATURES = {
    "age": np.sort(RNG.integers(18, 90, N)),
    "age in days": ROW + 9000,
    "built": 1820 + ROW,
    "season": 1980 + ROW // 5,
    "n_visits": RNG.permutation(N),
    "platelets": np.sort(RNG.permutation(300_000)[:N]) + 100_000,
    "glucose": np.sort(RNG.normal(size=N)).round(5),
    "body_mass_index": RNG.integers(15, 45, N),
    "paid": RNG.integers(0, 90, N),
    "patient": RNG.integers(0, 2, N),
    "subject": RNG.choice(["art", "law", "maths", "music", "physics"], N),
    "ward_id": RNG.integers(1, 4, N),
    "sample": RNG.normal(size=N).round(5),
    "t": 1_750_000_000 + ROW,
    "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(RNG.permutation(9000)[:N], "D"),
}


@pytest.mark.parametrize("name", IDS)
def test_an_id_is_no_feature_and_its_rows_stay_together(load, caplog, name):
    frame = table(**{name: IDS[name]})
    dataset = load(frame)
    assert names(dataset) == ["u", "v"] and "data.keep" in caplog.text
    parts = *data.hold_out(dataset.train, 0.25, 0), dataset.test
    values = [set(frame[name][rows_of(part, dataset)]) for part in parts]
    assert all(values) and sum(map(len, values)) == frame[name].nunique()
    assert name in names(load(frame, keep=name))


@pytest.mark.parametrize("name", FEATURES)
def test_a_measurement_is_no_id(load, name):
    dataset = load(table(**{name: FEATURES[name]}))
    assert name in names(dataset) and dataset.train.group is None


def test_a_named_group_stays_together_and_is_no_feature(load):
    frame = table(litter=ROW % 10)
    dataset = load(frame, group="Litter")
    assert names(dataset) == ["u", "v"]
    assert np.bincount(frame.litter[rows_of(dataset.test, dataset)]).max() == 20
    assert len(dataset.test.y) == 40
    assert "litter" in names(load(frame, group="litter", keep="litter"))
    with pytest.raises(InputError, match=r"Row 2 of test\.csv has '0'.*data\.group"):
        load(frame[:150], frame[150:], group="litter")


def test_an_id_that_names_the_client_or_crosses_another_leaves_a_split(load, caplog):
    dataset = load(table(site=ROW // 20, user_id=ROW // 20), client_feature="site")
    assert np.bincount(dataset.test.client).tolist() == [4] * 10
    dataset = load(table(user_id=ROW // 10, item_id=ROW % 13))
    assert len(set(rows_of(dataset.test, dataset) // 10)) == 4
    assert "rows of one 'item_id' may be on both sides" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"drop": "w"}, "data.drop='w' is not a column"),
        ({"drop": "y"}, "in data.target, so data.drop cannot"),
        ({"drop": "u", "keep": "u"}, "in data.keep, so data.drop cannot"),
        ({"drop": "u,v"}, "no column to predict"),
        ({"keep": "u"}, "data.keep='u' has no effect"),
        ({"group": "u"}, "data.group='u' has no effect"),
        ({"group": "u,v"}, "Name one"),
        ({"drop": "u", "labels": "tokens"}, "no effect on a table of text"),
    ],
)
def test_a_setting_without_effect_is_refused(load, options, cause):
    with pytest.raises(InputError, match=cause):
        load(table(), **options)


def test_copies_stay_together_and_a_coarse_table_splits_as_usual(load):
    dataset = load(pd.concat([table(w=NOISE[:, 2])] * 4).assign(id=np.arange(4 * N)))
    assert len(dataset.test.y) == 160 and not set(dataset.test.x[:, 0]) & set(dataset.train.x[:, 0])
    coarse = pd.DataFrame(RNG.integers(0, 2, (N, 4)), columns=[*"abcy"])
    assert data.fingerprint(load(coarse)) == data.fingerprint(load(coarse, rules=OFF))


@pytest.mark.parametrize(
    ("values", "stray", "every"),
    [
        (NOISE[:, 2] + 9, "<6", 3),
        (NOISE[:, 2] + 9, "<6", -4),
        (ROW % 7 + 6, "< 6", 3),
        (ROW % 40, "not done", 4),
        (FEATURES["born"].astype(str), "pending", 5),
    ],
)
def test_stray_text_is_refused_and_can_be_dropped(load, values, stray, every):
    lab = np.where((ROW % every == 0) == (every > 0), stray, np.array(values, str))
    with pytest.raises(InputError, match=rf"Row \d+ has '{stray}' in the column 'lab'.*data.drop"):
        load(table(lab=lab))
    assert names(load(table(lab=lab), drop="lab")) == ["u", "v"]


def test_a_few_numbers_with_an_open_end_are_categories(load):
    dataset = load(table(children=["0", "1", "2", ">2"] * 50))
    assert dataset.encoding["columns"][0]["categories"] == ["0", "1", "2", ">2"]


@pytest.mark.parametrize(
    ("trained", "tested", "target"),
    [
        (ROW % 8, ">7", False),
        (ROW % 70 + 19, ">89", False),
        (["13/01/2020", "05/01/2020"] * 100, "pending", False),
        (NOISE[:, 2], "<6", True),
    ],
)
def test_text_in_the_test_table_changes_no_type(load, trained, tested, target):
    frame = table(a=trained)
    with pytest.raises(InputError, match=rf"Row 2 of test\.csv has '{tested}'"):
        load(frame, frame[:9].assign(a=tested), target="a" if target else "y")


def test_the_test_table_decides_nothing(load):
    frame = table(
        a=["1,250", "950"] * 100, b=["p", "q"] * 100, c=["03.01.2020", "04.02.2020"] * 100
    )
    other = frame[::20].assign(a="0.5", b=["r", ""] * 5, c="13.01.2020", u=1e9)
    assert load(frame, frame[::20]).encoding == load(frame, other).encoding


def test_new_rows_get_the_stored_reading_alone_as_among_others(load, tmp_path):
    frame = table(pay=["1.250.000", "1.074"] * 100, day=["08.13.2021", "08.03.2021"] * 100)
    encoding = json.loads(json.dumps(load(frame, drop="u,v").encoding))
    frame[1:2].to_csv(tmp_path / "row.csv", index=False)
    frame[1:2].to_excel(tmp_path / "row.xlsx", index=False)
    expected = [(pd.Timestamp("2021-08-03") - pd.Timestamp(0)).days, 1074]
    for raw in frame[1::-1], frame.iloc[1], tmp_path / "row.csv", tmp_path / "row.xlsx":
        assert data.encode(raw, encoding)[0].tolist() == expected
    # A number that is stored as a number has no spelling.
    typed = frame[1:2].assign(pay=1.074)
    typed.to_parquet(tmp_path / "row.parquet")
    typed.to_excel(tmp_path / "row.xlsx", index=False)
    for raw in typed, typed.iloc[0], tmp_path / "row.parquet", tmp_path / "row.xlsx":
        assert data.encode(raw, encoding)[0, 1] == np.float32(1.074)
    for change in {"pay": ["1.074", "2.5"]}, {"day": ["08.03.2021", "13.03.2021"]}:
        with pytest.raises(InputError, match="Row 2 has"):
            data.encode(frame[:2].assign(**change), encoding)


def test_a_file_from_another_locale_keeps_its_decimals(load, tmp_path):
    encoding = load(table()).encoding
    (tmp_path / "new.csv").write_text("u;v\n1,074;2\n")
    np.testing.assert_allclose(data.encode(tmp_path / "new.csv", encoding), [[1.074, 2]])


@pytest.mark.parametrize("raw", [pd.DataFrame(), table()[:0], [], {}])
def test_no_rows_are_refused(load, raw):
    with pytest.raises(InputError, match="x is empty"):
        data.encode(raw, load(table()).encoding)


def test_a_missing_file_is_named(load):
    with pytest.raises(InputError, match=r"absent\.csv: there is no such file"):
        data.encode("absent.csv", load(table()).encoding)


@pytest.mark.parametrize("as_dates", [False, True])
def test_times_are_standardized_as_by_scikit_learn(load, as_dates):
    seconds = 1_750_000_000 + RNG.integers(0, 300, N)
    frame = table(at=pd.to_datetime(seconds, unit="s") if as_dates else seconds)
    dataset = load(frame[::2], frame[1::2])
    scaling = data.fit_scaling(dataset.train.x, inputs="table")
    expected = StandardScaler().fit(seconds[::2, None]).transform(seconds[1::2, None])
    for x in dataset.test.x, data.encode(frame[1::2], dataset.encoding):
        np.testing.assert_allclose(data.scale(x, scaling)[:, :1], expected, atol=1e-5)


def test_with_the_rules_off_the_columns_are_not_screened(load):
    lab = np.where(ROW % 3, np.array(NOISE[:, 2], str), "<6")
    dataset = load(table(at=1_750_000_000 + ROW, id=ROW // 4, lab=lab), rules=OFF)
    assert names(dataset) == ["at", "id", "u", "v"] and dataset.train.group is None
    assert set(dataset.train.x[:, 0]) == set(np.float32(1_750_000_000 + ROW))


@pytest.mark.parametrize("rules", [Rules(), OFF])
def test_a_stored_encoding_gives_the_same_data_although_its_gaps_were_refilled(load, rules):
    frame = table(dose=np.where(ROW % 5, NOISE[:, 2], np.nan))
    first = load(frame, rules=rules)
    train, validation = data.hold_out(first.train, 0.5, 0)
    stored = data.refill_gaps(dataclasses.replace(first, train=train), validation)[0].encoding
    assert stored != first.encoding
    again = load(frame.assign(new=ROW % 3), rules=rules, encoding=json.loads(json.dumps(stored)))
    assert data.fingerprint(again) == data.fingerprint(first)


def test_public_rows_alone_decide_and_no_client_moves_anothers_rows(load):
    frame = table(site=ROW % 4, patient_id=ROW // 12, dose=NOISE[:, 2], kind=["p", "q"] * 100)
    public = pd.DataFrame(
        {"Y": [0, 1, 1], "u": [1, 2, 3], "v": [3, 5, 4], "dose": [1, None, 2], "kind": [*"pqq"]}
    )
    changed = frame.assign(kind=frame.kind.mask(frame.site == 0, "rare"))[3:]
    changed.loc[changed.site == 0, ["dose", "y", "patient_id"]] = np.nan, 1, 999
    changed = pd.concat([changed[changed.site == 0], frame[frame.site > 0]])
    one, other = (load(each, public=public, client_feature="site") for each in (frame, changed))
    assert one.encoding == other.encoding and one.class_names == other.class_names == ("0", "1")
    assert one.public.x.tolist() == [[1, 0, 1, 0, 1, 3], [1.5, 1, 0, 1, 2, 5], [2, 0, 0, 1, 3, 4]]
    np.testing.assert_array_equal(*(d.test.x[d.test.client > 0] for d in (one, other)))
    sides = [frame.iloc[rows_of(split, one)] for split in (one.train, one.test)]
    assert len(sides[1]) > 30 and sides[0].merge(sides[1], on=["site", "patient_id"]).empty
    assert data.refill_gaps(one, one.test)[0].encoding == one.encoding
    with pytest.raises(InputError, match=r"privacy\.public_data .* most rows: 2"):
        load(frame.assign(y=2), public=public)
    rare = load(frame.assign(y=frame.y.mask(ROW < 3, 2)), public=public)
    assert (rare.class_names, len(rare.train.y) + len(rare.test.y)) == (("0", "1"), N - 3)
