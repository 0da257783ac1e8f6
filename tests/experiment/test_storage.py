"""File systems without `flock`, and buckets. A local folder stands in for both."""

import errno
import fcntl
import io
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from etils import epath
from etils.epath import backend, gpath

from normfed.errors import InputError
from normfed.experiment.weights import read_variables
from normfed.workdir import checkpoints, events, files, locks

CHECKPOINT = checkpoints.Checkpoint(2, {"weights": np.arange(5.0)}, [{"round": 1}])


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(request.param, "no locks")))
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.01)


def test_without_flock_a_living_launch_keeps_others_out(no_flock, tmp_path):
    folder = epath.Path(tmp_path)
    with files.locked(folder):
        for _ in range(2):  # A refused launch must leave the holder's mark alone.
            with pytest.raises(InputError, match="in use"), files.locked(folder):
                pass
    assert not os.listdir(tmp_path)


def test_without_flock_a_killed_launch_locks_nobody_out(no_flock, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_SILENCE_SECONDS", 0.05)
    with files.locked(epath.Path(tmp_path / "run")):
        killed = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    (left,) = killed.iterdir()
    (killed / ".lock").write_text("1234\nanother-node\n")  # An earlier release leaves this.
    with files.locked(epath.Path(killed)):
        assert not left.exists()


@pytest.mark.parametrize("committed", [False, True])
def test_an_interrupted_first_save_of_format_1_is_no_damage(committed, tmp_path):
    saved = tmp_path / "checkpoints/2"
    shutil.copytree(Path(__file__).parent / "formats/1/checkpoints/2", saved)
    (saved / "manifest.ocdbt").unlink()
    folder = epath.Path(tmp_path)
    if committed:
        with pytest.raises(InputError, match="Every checkpoint"):
            checkpoints.restore(folder)
        return
    (saved / "commit_success.txt").unlink()
    assert checkpoints.restore(folder) is None
    checkpoints.save(folder, CHECKPOINT)
    assert os.listdir(saved.parent) == ["2.npz"]


class UnavailableError(Exception):
    """Like the errors of TensorFlow and gcsfs, this is no `OSError`."""


@pytest.fixture
def mount(monkeypatch, tmp_path):
    """Makes gs://bucket a local folder behind one of etils' backends, so nothing reaches out."""

    class Mounted:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            def call(*args, **kwargs):
                args = [str(a).replace("gs://bucket", str(tmp_path)) for a in args]
                result = getattr(self.inner, name)(*args, **kwargs)
                if name == "glob":
                    return [found.replace(str(tmp_path), "gs://bucket") for found in result]
                return result

            return call

    def mount(inner):
        monkeypatch.setattr(gpath.PosixGPath, "_backend", Mounted(inner))
        return files.as_path("gs://bucket/run")

    return mount


@pytest.mark.parametrize(
    "use",
    [
        lambda folder: files.read_json(folder / "status.json"),
        lambda folder: files.write(folder / "a", "text"),
        lambda folder: files.locked(folder).__enter__(),
        lambda folder: (folder / "a").read_bytes(),
        lambda folder: list(folder.parent.iterdir()),
        checkpoints.restore,
    ],
)
def test_a_bucket_fails_with_an_os_error_of_one_line(mount, use):
    class Down:
        def __getattr__(self, name):
            raise UnavailableError("try\nlater")

    with pytest.raises(OSError, match=r"^gs://bucket.*: UnavailableError: try later$"):
        use(mount(Down()))


def test_initial_variables_and_events_in_a_bucket_fail_clearly(mount):
    folder = mount(mock.Mock(**{"open.side_effect": UnavailableError}))
    with pytest.raises(InputError, match=r"initial_variables.*UnavailableError"):
        read_variables("gs://bucket/model.msgpack")
    with pytest.raises(OSError, match="UnavailableError"):
        events.EventsLog(folder, 0).flush()


@pytest.mark.parametrize("in_bucket", [True, False])
def test_each_flush_leaves_the_events_as_tensorboardx_writes_them(mount, tmp_path, in_bucket):
    from tensorboardX import record_writer
    from tensorboardX.proto import event_pb2

    (tmp_path / "run").mkdir()
    log = events.EventsLog(
        mount(backend.os_backend) if in_bucket else epath.Path(tmp_path / "run"), 4
    )
    for last in 5, 6:
        log.add(last, {"loss": last / 2, "not finite": None})
        log.flush()
        (path,) = (tmp_path / "run/tensorboard").glob("events.out.tfevents.*")
        rest, found = path.read_bytes(), []
        theirs = record_writer.RecordWriter(str(tmp_path / "theirs"))
        while rest:
            length = int.from_bytes(rest[:8], "little")
            theirs.write(rest[12 : 12 + length])
            found.append(event_pb2.Event.FromString(rest[12 : 12 + length]))
            rest = rest[16 + length :]
        theirs.close()
        assert path.read_bytes() == (tmp_path / "theirs").read_bytes()
        assert found[0].file_version == "brain.Event:2" and found[1].step == 5
        values = [(e.step, v.tag, v.simple_value) for e in found for v in e.summary.value]
        assert values == [(step, "loss", step / 2) for step in range(5, last + 1)]


@pytest.mark.parametrize("good_reads", [0, 1, 3])
def test_an_outage_is_not_taken_for_a_damaged_checkpoint(mount, monkeypatch, tmp_path, good_reads):
    folder = mount(backend.os_backend)
    checkpoints.save(folder, CHECKPOINT)
    reads = iter(range(good_reads))

    class Failing(io.FileIO):
        def read(self, *args):
            if next(reads, None) is None:
                raise UnavailableError
            return super().read(*args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="UnavailableError"):
        patch.setattr(backend.os_backend, "open", Failing)
        checkpoints.restore(folder)
    (tmp_path / "run/checkpoints/2.npz").write_bytes(b"PK\x03\x04 cut")
    with pytest.raises(InputError, match="Every checkpoint"):
        checkpoints.restore(folder)


@pytest.mark.slow
@pytest.mark.parametrize("client", ["tensorflow", "fsspec"])
def test_checkpoints_pass_through_the_real_clients(mount, client):
    """TensorFlow's files cannot seek while they are written, which `zipfile` tries."""
    pytest.importorskip(client)
    folder = mount(backend.tf_backend if client == "tensorflow" else backend.fsspec_backend)
    assert checkpoints.restore(folder) is None
    for round in (1, 2, 3):
        checkpoints.save(folder, CHECKPOINT._replace(round=round))
    restored = checkpoints.restore(folder)
    assert (restored.round, restored.metrics) == (3, CHECKPOINT.metrics)
    np.testing.assert_array_equal(restored.arrays["weights"], np.arange(5.0))
    with pytest.raises(FileNotFoundError):
        (folder / "checkpoints/1.npz").read_bytes()


def test_an_unknown_store_is_refused():
    with pytest.raises(InputError, match="gcs://bucket/run is neither"):
        files.as_path("gcs://bucket/run")
