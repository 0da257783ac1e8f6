"""The cache's file format. `test_images.py` and `test_tfds.py` show when it is used."""

import numpy as np
import pytest

from normfed.data.sources import cache

# x is longer than what zipfile reads ahead, so reading its header does not verify its checksum.
ARRAYS = {"x": np.full((2, 9000), 7, np.uint8), "names": np.array(["thé", "ant"])}


@pytest.fixture
def stored(cache_dir):
    """An entry that holds `ARRAYS`, and its file."""
    entry = cache.Entry("source", [])
    entry.store(ARRAYS)
    (path,) = (cache_dir / "data").iterdir()
    return entry, path


def assert_is_arrays(fetched):
    assert list(fetched) == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(fetched[name], array, strict=True)


@pytest.mark.filterwarnings("ignore")  # NumPy and Python warn about some damaged headers.
def test_no_flipped_bit_gives_other_arrays(stored):
    entry, path = stored
    assert_is_arrays(entry.fetch())
    content = path.read_bytes()
    start = content.index(ARRAYS["x"].tobytes())
    with path.open("r+b", buffering=0) as file:
        for position in [*range(start + 1), *range(start + 17_999, len(content))]:
            file.seek(position)
            file.write(bytes([content[position] ^ 8]))  # This turns a 9 into a 1, for example.
            if (fetched := entry.fetch()) is not None:  # Zip ignores some bytes, such as dates.
                assert_is_arrays(fetched)
            file.seek(position)
            file.write(content[position : position + 1])


def test_an_entry_that_another_job_stored_is_left_in_place(stored):
    _, path = stored
    inode = path.stat().st_ino
    cache.Entry("source", []).store(ARRAYS)
    assert path.stat().st_ino == inode
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_leaves_nothing_behind(cache_dir, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    assert_is_arrays(cache.Entry("source", []).store(ARRAYS))
    assert not list((cache_dir / "data").iterdir())


def test_an_entry_of_an_older_reader_is_stale(stored, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_FORMAT", cache.CACHE_FORMAT + 1)
    assert cache.Entry("source", []).fetch() is None
