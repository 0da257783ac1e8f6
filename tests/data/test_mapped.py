"""Examples above the size limit are mapped from their files, where that is possible."""

import struct
import tracemalloc

import numpy as np
import pytest

from normfed import data
from normfed.data import limits
from normfed.errors import InputError

X = np.random.default_rng(0).integers(0, 256, (600, 16, 16, 1), np.uint8)
Y = np.arange(600, dtype=np.uint8) % 3


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", X.nbytes // 2)


def write_npz(folder, x, save=np.savez):
    save(folder / "data.npz", x_train=x, y_train=Y, x_test=x[:9], y_test=Y[:9])
    return folder / "data.npz"


def write_idx(folder, x):
    for split, count in ("train", 600), ("t10k", 9):
        for name, array in ("images-idx3", x[:count, ..., 0]), ("labels-idx1", Y[:count]):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder


@pytest.mark.parametrize(
    ("write", "x"), [(write_npz, X), (write_npz, X / np.float32(255)), (write_idx, X)]
)
def test_the_examples_are_right_and_are_not_held_in_memory(write, x, tmp_path):
    path = write(tmp_path, x)
    tracemalloc.start()
    try:
        dataset = data.load(path)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < X.nbytes / 3
    np.testing.assert_array_equal(dataset.train.x, x)
    np.testing.assert_array_equal(dataset.test.x, x[:9])
    with pytest.raises(InputError, match="Holding out examples copies"):
        data.hold_out(dataset.train, 0.1, 0)


@pytest.mark.parametrize(
    ("x", "save"), [(X, np.savez_compressed), (X / 255, np.savez), (X > 9, np.savez)]
)
def test_what_would_need_a_copy_is_refused_with_the_cure(x, save, tmp_path):
    with pytest.raises(InputError, match="uint8 or float32 in an uncompressed"):
        data.load(write_npz(tmp_path, x, save))


def test_a_changed_byte_in_a_mapped_archive_is_noticed(tmp_path):
    path = write_npz(tmp_path, X)
    content = bytearray(path.read_bytes())
    content[100_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"x_train.* damaged"):
        data.load(path)
