"""TFDS, offline: it prepares small data sets defined here, and real MNIST from local files."""

import builtins
import hashlib
import importlib.util
import shutil
import subprocess
import sys
from typing import ClassVar

import numpy as np
import pytest
import requests
import tensorflow_datasets as tfds

from normfed import data, experiment
from normfed.config.rules import Rules
from normfed.data import limits
from normfed.data.sources import cache, tfrecord
from normfed.errors import InputError

needs_tensorflow = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None,
    reason='TFDS needs TensorFlow to prepare a data set: pip install ".[tensorflow]"',
)

X = np.random.default_rng(0).integers(0, 256, (30, 5, 6, 3), np.uint8)
NAMES = ("zebra", "ant", "moth")


class NormfedToy(tfds.core.GeneratorBasedBuilder):
    """Example i has the image X[i], the label i % 3 and the writer i % 4."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(shape=(None, None, 3)),
            "species": tfds.features.ClassLabel(names=NAMES),
            "writer": tfds.features.Text(),
            "index": np.int64,
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples(range(20)),
            "validation": self._generate_examples(range(20, 30)),
            "unlabelled": self._generate_examples(range(3), labelled=False),
            "ragged": self._generate_examples(range(3), ragged=True),
        }

    def _generate_examples(self, rows, labelled=True, ragged=False):
        for i in rows:
            photo, species = X[i, : i + 1] if ragged else X[i], i % 3 if labelled else -1
            yield i, {"photo": photo, "species": species, "writer": f"w{i % 4}", "index": i}


class NormfedSplits(NormfedToy):
    """Has the splits in `ROWS`, which a test sets."""

    ROWS: ClassVar[dict[str, range]] = {}

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(rows) for name, rows in self.ROWS.items()}


class NormfedTable(tfds.core.GeneratorBasedBuilder):
    """Holds plain floats. Unlike a PNG, they have no checksum of their own."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"x": tfds.features.Tensor(shape=(2,), dtype=np.float32), "y": np.int64}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("x", "y")
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(), "test": self._generate_examples()}

    def _generate_examples(self):
        for i in range(2):
            yield i, {"x": [1.5, i], "y": i}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def fail(*args, **kwargs):
        raise requests.ConnectionError("no route to host")

    monkeypatch.setattr(requests.Session, "request", fail)


@pytest.fixture
def toy(tmp_path):
    return lambda **options: data.load("normfed_toy", directory=str(tmp_path), **options)


def rows_of(split):
    return np.array([[image.tobytes() for image in X].index(x.tobytes()) for x in split.x])


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@needs_tensorflow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
@pytest.mark.slow
def test_images_labels_and_clients_stay_together(toy, tmp_path, monkeypatch, file_format):
    if file_format == "array_record":
        pytest.importorskip("array_record", reason="array_record exists only on Linux")
        NormfedToy(data_dir=tmp_path, file_format=file_format).download_and_prepare()
    for _ in "decoded", "cached":
        train, test, names = dataset = toy(client_feature="writer")
        assert dataset.client_names == ("w0", "w1", "w2", "w3")
        monkeypatch.setattr(tfds, "builder", None)  # so the second load can only use the cache
        assert names == NAMES
        for split, expected in (train, range(20)), (test, range(20, 30)):
            rows = rows_of(split)
            assert sorted(rows) == list(expected)
            np.testing.assert_array_equal(split.y, rows % 3)
            np.testing.assert_array_equal(split.client, rows % 4)


@pytest.mark.parametrize(
    ("name", "upright", "turned"),
    [("emnist/letters", True, True), ("emnist", False, False), ("kmnist", True, False)],
)
def test_emnist_is_upright(monkeypatch, tmp_path, name, upright, turned):
    y, names = np.arange(30) % 3, {"label_names": np.array(NAMES), "client_names": np.array([])}
    arrays = {"x_train": X, "y_train": y, "x_test": X, "y_test": y} | names
    monkeypatch.setattr(cache.Entry, "fetch", lambda self: dict(arrays))
    dataset = data.load(name, directory=str(tmp_path), rules=Rules(upright_images=upright))
    for split in dataset.train, dataset.test:
        np.testing.assert_array_equal(split.x, X.transpose(0, 2, 1, 3) if turned else X)


@needs_tensorflow
def test_clients_from_a_class_label_have_its_names(toy):
    assert toy(client_feature="species").client_names == NAMES
    assert toy().client_names == ()


@needs_tensorflow
@pytest.mark.parametrize(
    ("names", "warned"),
    [
        ("train test train_extra test_extra", False),
        ("train validation extra_train validation_hard", False),
        ("training val train_extra test_challenge", False),
        ("train_small test_easy unlabelled validation_hard", True),
    ],
)
def test_the_most_exact_split_name_wins(monkeypatch, caplog, names, warned):
    rows = range(20), range(20, 24), range(24, 30), range(3)
    monkeypatch.setattr(NormfedSplits, "ROWS", dict(zip(names.split(), rows, strict=True)))
    train, test, _ = data.load("normfed_splits")
    assert (sorted(rows_of(train)), sorted(rows_of(test))) == (list(rows[0]), list(rows[1]))
    assert ("has no split named" in caplog.text) == warned


@needs_tensorflow
def test_equally_good_split_names_are_refused_until_one_is_chosen(monkeypatch):
    rows = {"train": range(20), "test_a": range(20, 24), "test_b": range(24, 30)}
    monkeypatch.setattr(NormfedSplits, "ROWS", rows)
    with pytest.raises(InputError, match=r"data\.test_split to one of: test_a, test_b"):
        data.load("normfed_splits")
    assert len(data.load("normfed_splits", test_split="test_b").test.y) == 6


@needs_tensorflow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_changed_value_is_refused_although_the_data_was_cached(tmp_path, file_format):
    if file_format == "array_record":
        pytest.importorskip("array_record", reason="array_record exists only on Linux")
    NormfedTable(data_dir=tmp_path, file_format=file_format).download_and_prepare()
    assert data.load("normfed_table", directory=str(tmp_path)).train.x[:, 0].tolist() == [1.5] * 2
    (path,) = tmp_path.glob(f"normfed_table/*/*-train.{file_format}*")
    path.write_bytes(path.read_bytes().replace(np.float32(1.5).tobytes(), np.float32(96).tobytes()))
    with pytest.raises(InputError, match=r"(?s)normfed_table.*damaged"):
        data.load("normfed_table", directory=str(tmp_path))


@needs_tensorflow
def test_every_changed_byte_and_every_cut_of_a_tfrecord_is_noticed(tmp_path):
    import tensorflow as tf

    path, written = tmp_path / "a.tfrecord", [b"first", b"", b"third"]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in written:
            writer.write(record)
    assert list(tfrecord.records(str(path))) == written
    content = path.read_bytes()
    for i in range(len(content)):
        path.write_bytes(content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :])
        with pytest.raises(InputError, match=r"a\.tfrecord .* fails its checksum"):
            list(tfrecord.records(str(path)))
    for length in set(range(len(content))) - {0, 21, 37}:  # Those three fall between records.
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"a\.tfrecord is truncated"):
            list(tfrecord.records(str(path)))


@needs_tensorflow
def test_a_tfrecord_with_too_few_records_is_named(toy, tmp_path):
    toy()
    (path,) = tmp_path.glob("normfed_toy/*/*-train.tfrecord*")
    path.write_bytes(b"")
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        toy()


@needs_tensorflow
def test_slices_select_what_tensorflow_reads(toy, tmp_path):
    splits = {"train_split": "train[25%:75%]+validation[:2]", "test_split": "train[-3:]"}
    dataset = toy(**splits)
    for split, name in zip((dataset.train, dataset.test), splits.values(), strict=True):
        expected = NormfedToy(data_dir=tmp_path).as_dataset(name).as_numpy_iterator()
        assert sorted(rows_of(split)) == sorted(example["index"] for example in expected)


@pytest.mark.slow
@needs_tensorflow
def test_prepared_data_loads_without_tensorflow_and_cached_data_without_tfds(toy, tmp_path):
    expected = data.fingerprint(toy())
    printed = run_python(f"""
import sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name == "tensorflow" else find(name, *args)
from normfed import data

for train_split in "", "train[:100%]":  # only the first is in the cache
    dataset = data.load("normfed_toy", directory={str(tmp_path)!r}, train_split=train_split)
    print(data.fingerprint(dataset), "tensorflow_datasets" in sys.modules)
""")
    assert printed == [expected, "False", expected, "True"]


@needs_tensorflow
def test_cache_follows_data_prepared_anew(toy, tmp_path, monkeypatch):
    before = toy()
    shutil.rmtree(tmp_path / "normfed_toy")
    monkeypatch.setitem(globals(), "X", 255 - X)
    np.testing.assert_array_equal(toy().train.x, 255 - before.train.x)


@needs_tensorflow
def test_tensorflow_is_denied_the_gpu_before_it_prepares(toy, monkeypatch, tmp_path):
    import tensorflow as tf

    calls = []

    def record(*args):
        calls.append((*args, (tmp_path / "normfed_toy").exists()))

    monkeypatch.setattr(tf.config, "set_visible_devices", record)
    toy()
    assert calls == [([], "GPU", False)]


@needs_tensorflow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"train_split": "trian"}, "data.train_split='trian'.*train, validation"),
        ({"test_split": "train[oops]"}, "data.test_split"),
        ({"test_split": "unlabelled"}, "without a label"),
        ({"train_split": "ragged"}, "differ in size"),
        ({"client_feature": "author"}, "data.client_feature='author'.*writer"),
    ],
)
def test_unusable_choices(toy, options, cause):
    with pytest.raises(InputError, match=cause):
        toy(**options)


@needs_tensorflow
def test_oversized_split_is_refused(toy, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", X.nbytes - 1)
    with pytest.raises(InputError, match=r"data\.train_split.*the limit is"):
        toy()


@needs_tensorflow
@pytest.mark.parametrize("pattern", ["*-train.tfrecord*", "dataset_info.json"])
def test_truncated_file_is_reported(toy, tmp_path, pattern):
    toy()
    (path,) = tmp_path.glob(f"normfed_toy/*/{pattern}")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"(?s)normfed_toy.*truncated"):
        toy()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mnsit", "Similar names: mnist"),
        ("data/my images", "not digits, an existing path or a TFDS data set"),
        ("emnist/leters", "letters"),
        ("imdb_reviews", "one image and one label"),
    ],
)
def test_unusable_names(name, cause):
    with pytest.raises(InputError, match=cause):
        data.load(name)


@pytest.mark.parametrize(
    "name", ["mnist", "fashion_mnist", "emnist/letters", "cifar10", "cifar100", "svhn_cropped"]
)
def test_unprepared_data_without_tensorflow_gives_the_install_command(name, monkeypatch):
    real_import = builtins.__import__

    def import_all_but_tensorflow(module, *args, **kwargs):
        if module == "tensorflow":
            raise ModuleNotFoundError(module)
        return real_import(module, *args, **kwargs)

    monkeypatch.setattr(builtins, "__import__", import_all_but_tensorflow)
    with pytest.raises(InputError, match=r'pip install "\.\[tensorflow\]"'):
        data.load(name)


@needs_tensorflow
def test_failed_download_says_what_to_do():
    with pytest.raises(InputError, match=r"no route to host\n.*data\.directory") as refusal:
        data.load("mnist")
    assert len(str(refusal.value).splitlines()) == 2


@pytest.mark.slow
@needs_tensorflow
def test_tfds_prepares_real_mnist(real_data, tmp_path, monkeypatch):
    # TFDS takes files from downloads/manual in place of a download, if their checksums match.
    manual = shutil.copytree(real_data / "mnist", tmp_path / "downloads/manual")
    url_infos = tfds.builder_cls("mnist").url_infos
    for url, info in list(url_infos.items()):
        content = (manual / info.filename).read_bytes()
        checksum = hashlib.sha256(content).hexdigest()
        local = type(info)(tfds.core.utils.Size(len(content)), checksum, info.filename)
        monkeypatch.setitem(url_infos, url, local)

    dataset = data.load("mnist", directory=str(tmp_path), train_split="train[:2000]")

    def examples(split):
        return [(x.tobytes(), y) for x, y in zip(split.x, split.y.tolist(), strict=True)]

    idx = data.load(real_data / "mnist")
    assert dataset.train.x.shape == (2000, 28, 28, 1)
    assert set(examples(dataset.train)) < set(examples(idx.train))
    assert sorted(examples(dataset.test)) == sorted(examples(idx.test))

    config = experiment.default_config()
    config.rounds, config.eval_every, config.diagnostics.every = 5, 0, 0
    config.data.update(name="mnist", directory=str(tmp_path), train_split="train[:2000]")
    config.model.name, config.model.norm, config.partition.kind = "mlp", "layer", "iid"
    result = experiment.run(config, tmp_path / "run", report=False)
    assert result.metrics[-1]["test/accuracy"] > 0.6  # chance is 0.1
