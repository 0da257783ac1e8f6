"""Training, `predict`, `evaluate` and `--evaluate` read rows alike, for every task and source."""

import json
import shutil
import struct
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from normfed import data
from normfed.cli import evaluation
from normfed.errors import InputError
from normfed.workdir import models
from tests.experiment import tiny

N = 60


class Linear(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, train):
        if x.dtype == np.int32:
            return nn.Embed(self.num_classes, self.num_classes)(x)
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1))


class Case(NamedTuple):
    """A source's config fields, and its test examples as a user holds them."""

    fields: dict[str, Any]
    x: Any
    y: Any = None


def rows(rng):
    frame = pd.DataFrame({"patient_id": np.arange(N) // 2, "site": np.arange(N) // 20 + 1})
    frame["key"] = rng.normal(size=N).round(6)
    frame["pay"] = rng.choice(["1.250.000", "1.074", "950", ""], N)
    frame["seen"] = rng.choice(["08.13.2021", "08.03.2021", "01.02.2021"], N)
    frame["at"] = 1_750_000_000 + rng.integers(0, 300, N)
    frame["kind"] = rng.choice(["dull", "Dull", "sharp", None], N)
    for name in "ill", "cough":
        frame[name] = rng.choice(["yes", "no"], N)
    frame["signs"] = rng.choice(["a; b", "b", "c", ""], N)
    frame["small"], frame["large"] = rng.normal(size=N), 1.75e9 + 100 * rng.normal(size=N)
    return frame


def table(folder, rng, target, kind, parts=1):
    frame = rows(rng)
    fields = {"data.target": target, "task.kind": kind, "data.client_feature": "site"}
    fields |= {"data.name": str(folder), "data.validation_fraction": 0.2}
    if parts == 2:
        is_test = frame.patient_id % 5 == 0
        frame[is_test].to_csv(folder / "test.csv", index=False)
        frame[~is_test].to_csv(folder / "train.csv", index=False)
        return Case(fields, frame[is_test])
    frame.to_csv(folder / "t.csv", index=False)
    labels = {"multilabel": "flags"}.get(kind)
    tested = data.load(folder, target=target, client_feature="site", labels=labels).test.x
    is_test = np.isin(frame["key"].astype(np.float32), tested)
    return Case(fields | {"data.name": str(folder / "t.csv")}, frame[is_test])


def passage(rng, letters):
    return "".join(rng.choice(list(letters), 9))


def text(folder, rng):
    for name, letters in ("train", "abc"), ("test", "abz"):
        frame = pd.DataFrame({"who": [*"pqpq"], "text": [passage(rng, letters) for _ in range(4)]})
        frame.to_csv(folder / f"{name}.csv", index=False)
    fields = {"data.target": "text", "data.client_feature": "who", "task.kind": "next_token"}
    return Case(fields | {"data.name": str(folder), "data.sequence_length": 12}, frame)


def archive(folder, rng, kind):
    x = rng.normal(size=(N, 3)) + np.array([0, 0, 1.75e9])
    y = {
        "classification": rng.choice(["cat", "dog"], N),
        "multilabel": rng.integers(0, 2, (N, 3)),
        "regression": rng.normal(size=N),
    }[kind]
    np.savez(folder / "a.npz", x=x, y=y)
    held = data.load(folder / "a.npz").test.x[:, 0]
    is_test = np.isin(x[:, 0].astype(np.float32), held)
    return Case({"data.name": str(folder / "a.npz"), "task.kind": kind}, x[is_test], y[is_test])


def token_ids(folder, rng):
    x = rng.integers(1, 6, (N, 7))
    np.savez(folder / "a.npz", x=x)
    return Case({"data.name": str(folder / "a.npz"), "task.kind": "next_token"}, x[-N // 5 :])


def images(folder, rng, as_idx):
    x, y = rng.integers(0, 256, (N, 4, 4), np.uint8), np.arange(N, dtype=np.uint8) % 3 + 1
    if as_idx:
        for name, array in ("images-idx3", x), ("labels-idx1", y):
            head = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"train-{name}-ubyte").write_bytes(head + array.tobytes())
    else:
        for i, (image, label) in enumerate(zip(x, y, strict=True)):
            (folder / str(label)).mkdir(exist_ok=True)
            Image.fromarray(image).save(folder / f"{label}/{i}.png")
    test = data.load(folder).test
    return Case({"data.name": str(folder)}, test.x, test.y + 1)


def leaf(folder, rng, is_text):
    for split, letters in ("train", "abc"), ("test", "abz"):
        texts = [passage(rng, letters) for _ in range(2)]
        users = [
            {"x": [t[i : i + 4] for i in range(5)], "y": list(t[4:])}
            if is_text
            else {"x": rng.normal(size=(9, 3)).tolist(), "y": [1, 2, 3] * 3}
            for t in texts
        ]
        (folder / f"{split}.json").write_text(json.dumps({"user_data": dict(enumerate(users))}))
    if is_text:
        fields = {"task.kind": "next_token", "data.sequence_length": 12}
        return Case(fields | {"data.name": str(folder)}, texts)
    return Case({"data.name": str(folder)}, *(users[0][key] + users[1][key] for key in "xy"))


def digits(folder, rng):
    return Case({"data.name": "digits"}, *data.load("digits").test[:2])


SOURCES = {
    "table of classes": (table, "ill", "classification"),
    "table of numbers": (table, "small,large", "regression"),
    "table of flags": (table, "ill,cough", "multilabel"),
    "table of lists": (table, "signs", "multilabel"),
    "two tables": (table, "ill", "classification", 2),
    "text": (text,),
    "npz of classes": (archive, "classification"),
    "npz of numbers": (archive, "regression"),
    "npz of flags": (archive, "multilabel"),
    "npz of tokens": (token_ids,),
    "idx": (images, True),
    "class folders": (images, False),
    "leaf": (leaf, False),
    "leaf text": (leaf, True),
    "digits": (digits,),
}
QUICK = "table of classes", "table of numbers", "text"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {}

    def trained(name):
        if name not in runs:
            make, *arguments = SOURCES[name]
            rng = np.random.default_rng([*name.encode()])
            case = make(tmp_path_factory.mktemp("data"), rng, *arguments)
            fields = {"model.name": f"{__name__}:Linear", "rounds": 2, "client.batch_size": 8}
            fields |= {"partition.kind": "iid", "partition.num_clients": 2}
            fields |= {"server.clients_per_round": 0}
            if name == "table of classes":
                fields |= {"partition.kind": "natural", "partition.num_clients": None}
                fields |= {"model.private": "*bias"}
            runs[name] = case, tiny.run(tmp_path_factory.mktemp("run"), fields | case.fields)
        return runs[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORMFED_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield trained


def logged(result):
    row = result.metrics[-1]
    return {n.removeprefix("test/"): row[n] for n in row if n.startswith("test/") and row[n]}


def assert_logged(scores, result):
    expected = logged(result)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def launched(result, folder, **changes):
    changes = {f"data.{name}": str(value) for name, value in changes.items()}
    evaluation.evaluate([str(result.workdir)], changes, str(folder))
    return pd.read_csv(folder / "evaluation.csv").iloc[0]


EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SOURCES]


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_a_runs_own_data_gives_its_logged_score(trained, tmp_path, name):
    case, result = trained(name)
    assert_logged(result.evaluate(case.x, case.y), result)
    assert_logged(launched(result, tmp_path), result)
    if (own := case.fields["data.name"]) != "digits":
        copy = shutil.copy if "." in own[-4:] else shutil.copytree
        moved = copy(own, tmp_path / f"copy{own[-4:]}")
        assert_logged(launched(result, tmp_path, name=moved), result)


@pytest.mark.parametrize("name", EVERY)
def test_one_row_alone_gives_what_it_gives_among_others(trained, name):
    case, result = trained(name)
    x = list(case.x.text) if name == "text" else case.x
    x = x[:, :-1] if name == "npz of tokens" else x[:12]
    alone = np.concatenate([result.predict(x[i : i + 1]) for i in range(len(x))])
    np.testing.assert_allclose(alone, result.predict(x), rtol=0, atol=1e-3)


def test_its_own_table_is_known_in_another_order_and_other_rows_are_all_scored(trained, tmp_path):
    case, result = trained("table of classes")
    own = pd.read_csv(case.fields["data.name"], dtype=str)
    own[::-1].to_excel(tmp_path / "sorted.xlsx", index=False)
    assert_logged(launched(result, tmp_path, name=tmp_path / "sorted.xlsx"), result)
    rows(np.random.default_rng(1)).to_csv(tmp_path / "other.csv", index=False)
    assert launched(result, tmp_path, name=tmp_path / "other.csv").examples == N
    with pytest.raises(InputError, match="The run predicts 'ill'"):
        launched(result, tmp_path, target="cough")


def test_targets_are_matched_by_name_and_predicted_in_their_own_units(trained, tmp_path):
    case, result = trained("table of numbers")
    y = case.x[["small", "large"]]
    errors = result.predict(case.x) - y.to_numpy()
    assert np.abs(errors).mean() == pytest.approx(logged(result)["mae"], rel=1e-4)
    for given in y, y.iloc[:, ::-1], y.to_numpy(), y.iloc[:, ::-1].to_dict("records"):
        assert_logged(result.evaluate(case.x, given), result)
    case.x.iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False)
    for changes in {}, {"name": tmp_path / "new.csv"}:
        assert_logged(launched(result, tmp_path, target="large,small", **changes), result)
    with pytest.raises(InputError, match="target 'large' is not a column"):
        result.evaluate(case.x, y.rename(columns={"large": "big"}))


def test_a_client_has_the_id_that_the_data_gives_it(trained):
    case, result = trained("table of classes")
    stored = models.from_bytes((result.workdir / models.CLIENTS).read_bytes())
    assert set(result.client_variables) == {1, 2, 3}
    shared = result.variables["params"]["Dense_0"]["bias"]
    for client, position in (1, "0"), ("2", "1"), (np.int64(3), "2"):
        own = stored[position]["params"]["Dense_0"]["bias"]
        change = result.predict(case.x, client=client) - result.predict(case.x)
        np.testing.assert_allclose(change[0], own - shared, atol=1e-5)
    with pytest.raises(InputError, match="These did: 1, 2, 3"):
        result.predict(case.x, client=0)
