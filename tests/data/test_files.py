"""The digits, `.npz` archives and IDX folders."""

import gzip
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from normfed import data
from normfed.config.rules import Rules
from normfed.errors import InputError

X = np.random.default_rng(0).integers(0, 256, (10, 5, 6), np.uint8)
Y = np.arange(10, dtype=np.uint8) % 3
ARRAYS = {"x_train": X[:7], "y_train": Y[:7], "x_test": X[7:], "y_test": Y[7:]}


def assert_loads_the_arrays(path):
    train, test, _ = data.load(path)
    for split, rows in (train, slice(7)), (test, slice(7, None)):
        np.testing.assert_array_equal(split.x, X[rows, ..., None], strict=True)
        np.testing.assert_array_equal(split.y, Y[rows])


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    train, test, names = data.load("digits")
    assert (train.x.shape, test.x.shape, len(names)) == ((1438, 8, 8, 1), (359, 8, 8, 1), 10)
    ours = np.round(np.concatenate([train.x, test.x]).reshape(-1, 64) / 255 * 16)
    ours = np.column_stack([ours, np.concatenate([train.y, test.y])])
    assert sorted(ours.tolist()) == sorted(np.column_stack([pixels, labels]).tolist())


@pytest.mark.slow
def test_digits_import_no_heavy_library():
    code = (
        "import sys; from normfed import data; data.load('digits');"
        "print({'sklearn', 'PIL', 'tensorflow', 'tensorflow_datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("", {}, "data.name"),
        ("gs://bucket/images", {}, "local path"),
        ("missing.npz", {}, "No such file"),
        ("./missing", {}, "No such file"),
        ("digits", {"train_split": "train[:10]"}, "for TFDS only"),
    ],
)
def test_bad_names(name, options, cause):
    with pytest.raises(InputError, match=cause):
        data.load(name, **options)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_val Y_val",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "train/x train/y test/x test/y",
        "mine/x_train mine/y_train mine/x_test mine/y_test",
    ],
)
def test_npz_keys_as_people_name_them(tmp_path, save, keys):
    save(tmp_path / "mes données.npz", **dict(zip(keys.split(), ARRAYS.values(), strict=True)))
    assert_loads_the_arrays(tmp_path / "mes données.npz")


def test_npz_prefers_test_to_val_and_names_what_it_leaves(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x_val=X, y_val=Y, notes={"never": "unpickled"}, **ARRAYS)
    assert_loads_the_arrays(tmp_path / "a.npz")
    assert "x_val, y_val, notes" in caplog.text


def test_npz_arrays_with_longer_names_replace_no_split(tmp_path, caplog):
    extra = {"x_train_extra": X, "y_train_extra": Y, "x_test_hard": X, "y_test_hard": Y}
    np.savez(tmp_path / "a.npz", **ARRAYS, **extra)
    assert_loads_the_arrays(tmp_path / "a.npz")
    assert ", ".join(extra) in caplog.text


def test_npz_with_clients_and_no_splits(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(tmp_path / "a.npz", x=X, y=Y, client=["b", "a"] * 5)
    train, test, _ = dataset = data.load("~/a.npz")
    assert dataset.client_names == ("a", "b")
    assert (np.bincount(train.client).tolist(), sorted(test.client)) == ([4, 4], [0, 1])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"arr_0": X, "arr_1": Y}, "x_train and y_train, but has: arr_0, arr_1"),
        (ARRAYS | {"train_images": X}, "both x_train and train_images"),
        (ARRAYS | {"extra/x_train": X}, "both x_train and extra/x_train"),
        (ARRAYS | {"y_train": Y[:7].astype(object)}, "y_train in .* only pickle could load"),
    ],
)
def test_unusable_npz(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        data.load(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-200], lambda b: b[:250] + b"damage" + b[256:]]
)
def test_damaged_npz(tmp_path, save, damage):
    path = tmp_path / "a.npz"
    save(path, **ARRAYS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="truncated"):
        data.load(path)


def test_npz_whose_header_was_damaged_to_a_smaller_shape(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=np.zeros((10, 9000), np.uint8), y=Y)
    path.write_bytes(path.read_bytes().replace(b"(10, 9000)", b"(10, 1000)"))
    with pytest.raises(InputError, match=r"x in .* damaged"):
        data.load(path)


def test_oversized_npz_is_refused_from_its_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x_train.npy", b"")
        archive.writestr("y_train.npy", b"")
        archive.getinfo("x_train.npy").file_size = 40 * 2**30
    with pytest.raises(InputError, match=r"40\.0 GiB in memory; the limit is"):
        data.load(tmp_path / "a.npz")


def idx_bytes(array):
    code = {"|u1": 0x08, ">i4": 0x0C}[array.dtype.str]
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, name="{split}-{role}-idx{rank}-ubyte", pack=bytes, test="t10k", dtype="u1"):
    for key, array in ARRAYS.items():
        split = "train" if "train" in key else test
        role = "images" if key[0] == "x" else "labels"
        path = folder / name.format(split=split, role=role, rank=array.ndim)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx_bytes(array.astype(dtype))))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"name": "{split}-{role}-idx{rank}-ubyte.gz", "pack": gzip.compress},
        {"name": "{split}-{role}-idx{rank}-ubyte.gz"},
        {"pack": gzip.compress},
        {"name": "{split}-{role}.idx{rank}-ubyte"},
        {"name": "{split}_{role}.IDX"},
        {"name": "kmnist-{split}-{role}-idx{rank}-ubyte", "test": "test"},
        {"name": "{split}-{role}-idx{rank}-int", "dtype": ">i4"},
        {"name": "MNIST/raw/{split}-{role}-idx{rank}-ubyte"},
        {"name": "{split}-{role}-idx{rank}-ubyte/{split}-{role}.idx{rank}-ubyte"},
    ],
)
def test_idx_as_people_have_them(tmp_path, options):
    write_idx(tmp_path, **options)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"resource fork")
    assert_loads_the_arrays(tmp_path)


@pytest.mark.parametrize("upright", [True, False])
def test_emnist_is_upright(tmp_path, upright):
    write_idx(tmp_path, "emnist-letters-{split}-{role}-idx{rank}-ubyte", test="test")
    dataset = data.load(tmp_path, rules=Rules(upright_images=upright))
    x = np.concatenate([dataset.train.x, dataset.test.x])[..., 0]
    np.testing.assert_array_equal(x, [image.T if upright else image for image in X])


def test_idx_both_packed_and_unpacked(tmp_path):
    write_idx(tmp_path)
    write_idx(tmp_path, "{split}-{role}-idx{rank}-ubyte.gz", gzip.compress)
    assert_loads_the_arrays(tmp_path)


def test_idx_files_with_longer_names_replace_no_split(tmp_path, caplog):
    write_idx(tmp_path)
    assert_loads_the_arrays(tmp_path)
    assert not caplog.text
    for name in "train-extra-images-idx3-ubyte", "val-images-idx3-ubyte":
        (tmp_path / name).write_bytes(idx_bytes(X))
    assert_loads_the_arrays(tmp_path)
    assert "train-extra-images-idx3-ubyte, val-images-idx3-ubyte" in caplog.text


def test_idx_splits_of_two_data_sets_are_refused(tmp_path):
    write_idx(tmp_path, "digits-{split}-{role}-idx{rank}-ubyte")
    for path in list(tmp_path.glob("*t10k*")):
        path.rename(path.with_name(path.name.replace("digits", "letters")))
    with pytest.raises(InputError, match="different data sets"):
        data.load(tmp_path)
    np.testing.assert_array_equal(
        data.load(tmp_path, rules=Rules(judge_arrays=False)).train.y, Y[:7]
    )


def test_idx_of_two_data_sets_is_ambiguous(tmp_path):
    for name in "digits", "letters":
        write_idx(tmp_path, name + "-{split}-{role}-idx{rank}-ubyte")
    with pytest.raises(InputError, match=r"both digits-.* and letters-"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no train-images-idx3-ubyte"),
        (b"", "truncated"),
        (idx_bytes(X[:7])[:-1], "truncated"),
        (idx_bytes(X[:7]) + b"more", "longer"),
        (gzip.compress(idx_bytes(X[:7]), mtime=0)[:-4], "truncated"),
        (b"<html>403 Forbidden</html>", "does not start as an IDX file"),
        (idx_bytes(X), "10 examples but y_train has 7"),
        (struct.pack(">HBB3I", 0, 8, 3, 10**9, 28, 28), "the limit is"),
    ],
    ids=["missing", "empty", "short", "long", "short-gzip", "html", "count", "huge"],
)
def test_bad_idx(tmp_path, content, cause):
    write_idx(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte"
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        data.load(tmp_path)


def write_qmnist_labels(folder, classes=Y):
    """As in QMNIST, the test labels go on after those of the images."""
    rows = np.zeros((12, 8), ">i4")
    rows[:10, 0], rows[:, 2] = classes, 2100 + np.arange(12) // 4
    for split, part in ("train", rows[:7]), ("test", rows[7:]):
        (folder / f"qmnist-{split}-labels-idx2-int.gz").write_bytes(gzip.compress(idx_bytes(part)))


@pytest.mark.parametrize("source", ["QMNIST alone", "QMNIST's labels", "beside", "elsewhere"])
def test_idx_files_by_writer(tmp_path, source):
    folder, feature = tmp_path / "mnist", "writer"
    if source == "QMNIST alone":
        write_idx(folder, "qmnist-{split}-{role}-idx{rank}-ubyte", test="test")
        (folder / "qmnist-train-labels-idx1-ubyte").unlink()
    else:
        write_idx(folder)
    if source.startswith("QMNIST"):
        write_qmnist_labels(folder)
    else:
        ids = 2100 + np.arange(10) // 4
        path = (folder if source == "beside" else tmp_path) / "ids.npz"
        np.savez(path, client_train=ids[:7], client_test=ids[7:])
        feature = feature if source == "beside" else str(path)
        assert data.load(folder).train.client is None
    assert_loads_the_arrays(folder)
    dataset = data.load(folder, client_feature=feature)
    assert dataset.client_names == ("2100", "2101", "2102")
    assert [split.client.tolist() for split in (dataset.train, dataset.test)] == [
        [0, 0, 0, 0, 1, 1, 1],
        [1, 2, 2],
    ]


def test_writers_that_are_missing_or_of_other_images(tmp_path):
    write_idx(tmp_path)
    for feature, cause in ("writer", "needs QMNIST's"), ("author", "must be writer"):
        with pytest.raises(InputError, match=cause):
            data.load(tmp_path, client_feature=feature)
    write_qmnist_labels(tmp_path, classes=Y[::-1])
    with pytest.raises(InputError, match="belong to other images"):
        data.load(tmp_path, client_feature="writer")
