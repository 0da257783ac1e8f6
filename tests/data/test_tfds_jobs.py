"""Jobs that prepare one TFDS data set together. The other job's steps are forced in between."""

import errno
import fcntl
import shutil
import sys
from unittest import mock

import pytest

from normfed.data.sources import files, tfds
from normfed.errors import InputError


@pytest.mark.parametrize("temporary", ["incomplete.AB12CD_1.0.0", "1.0.0.incompleteAB12CD"])
def test_another_jobs_temporary_folder_may_vanish(temporary, tmp_path, monkeypatch):
    for name in (f"large/{temporary}", "small/1.0.0"):
        (tmp_path / "toy" / name).mkdir(parents=True)
        (tmp_path / "toy" / name / "shard").touch()

    def list_then_remove(folder, entries=files.entries):
        found = entries(folder)
        if temporary in [entry.name for entry in found]:
            shutil.rmtree(tmp_path / "toy/large" / temporary)
        return found

    monkeypatch.setattr(files, "entries", list_then_remove)
    assert tfds._prepared_files("toy", str(tmp_path)) == [str(tmp_path / "toy/small/1.0.0/shard")]


@pytest.fixture
def builder(monkeypatch):
    builder = mock.Mock(**{"is_prepared.return_value": False})
    builder.name, builder.info.features = "toy", {"image": mock.Mock(shape=(2, 2, 1))}
    monkeypatch.setitem(sys.modules, "tensorflow", mock.Mock())
    monkeypatch.setattr(tfds, "_builder", lambda *args: builder)
    monkeypatch.setattr(tfds, "_feature_keys", lambda *args: {"x": "image"})
    return builder


def test_a_job_holds_the_lock_while_it_prepares(builder, tmp_path):
    def try_as_another_job():
        with (tmp_path / "new/.toy.lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    builder.download_and_prepare = try_as_another_job
    with pytest.raises(InputError, match="BlockingIOError"):
        tfds._prepared_builder("toy", str(tmp_path / "new"), "")
    try_as_another_job()


def test_without_flock_the_slower_job_takes_the_faster_ones_files(builder, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    (tmp_path / ".toy.lock").write_text("1234\nanother-node\n")

    def lose_the_race():
        builder.is_prepared.return_value = True
        raise FileExistsError("Cannot rename")

    builder.download_and_prepare = lose_the_race
    assert tfds._prepared_builder("toy", str(tmp_path), "") is builder


def test_a_bucket_that_refuses_gets_one_line(builder):
    builder.is_prepared.side_effect = RuntimeError("no\naccess")
    with pytest.raises(InputError, match=r"toy in gs://bucket: RuntimeError: no access$"):
        tfds._prepared_builder("toy", "gs://bucket", "")
