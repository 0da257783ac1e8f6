"""Damaged files in a workdir: what can be rebuilt is, and the rest gets one line with its name."""

import errno
import resource
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from etils import epath

from normfed import experiment, report
from normfed.errors import InputError
from normfed.workdir import checkpoints, diagnostics, files
from tests.experiment import tiny

FORMAT_1 = Path(__file__).parent / "formats/1-own-model"


def cut(path, length=None):
    content = path.read_bytes()
    path.write_bytes(content[: length or len(content) // 2])


def flip_a_bit(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


def keep_one_line(path):
    path.write_bytes(path.read_bytes().splitlines(True)[0])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("metrics.jsonl", keep_one_line),
        ("metrics.jsonl", lambda path: cut(path, path.stat().st_size - 20)),
        ("metrics.jsonl", Path.unlink),
        ("model.msgpack", cut),
        ("model.msgpack", flip_a_bit),
        ("model.msgpack", Path.unlink),
        ("status.json", cut),
    ],
)
@pytest.mark.slow
def test_a_damaged_file_is_named_and_then_rebuilt(name, damage, finished, original, caplog):
    damage(finished / name)
    with pytest.raises(InputError, match=rf"^\S*{name} is damaged[^\n]*$"):
        experiment.load(finished)
    assert tiny.run(finished).metrics == experiment.load(original).metrics  # The timings too.
    assert name in caplog.text
    tiny.assert_same_run(finished, original)


@pytest.mark.parametrize("damage", [keep_one_line, cut])
def test_cut_metrics_are_whole_again_after_extending(damage, finished, original):
    damage(finished / "metrics.jsonl")
    rows = tiny.run(finished, {"rounds": 6}).metrics
    assert [row["round"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[:4] == experiment.load(original).metrics


@pytest.mark.parametrize(
    ("name", "damage"), [("metrics.jsonl", keep_one_line), ("checkpoints/2/manifest.ocdbt", cut)]
)
def test_what_format_1_cannot_rebuild_is_refused_and_the_model_kept(name, damage, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    config = experiment.load(folder).config
    damage(folder / name)
    before, config.rounds = tiny.files(folder), 3
    with pytest.raises(InputError, match=rf"^[^\n]*{name.partition('/')[0]} is damaged[^\n]*$"):
        experiment.run(config, folder, report=False)
    assert tiny.files(folder) == before | {folder / ".lock": b""}


def test_cut_diagnostics_are_named_before_training_and_may_be_deleted(finished):
    (path,) = (finished / "diagnostics").iterdir()
    cut(path)
    before = tiny.files(finished)
    with pytest.raises(InputError, match=r"^\S*00000001.parquet is damaged.*Delete it[^\n]*$"):
        tiny.run(finished, {"rounds": 6})
    assert tiny.files(finished) == before
    path.unlink()
    tiny.run(finished, {"rounds": 6})
    assert set(report.load_diagnostics(finished)["round"]) == {5, 6}


@pytest.mark.slow
def test_no_flipped_bit_in_a_parquet_file_loads_as_other_data(tmp_path):
    log = diagnostics.DiagnosticsLog(epath.Path(tmp_path), 0)
    table = pa.table({"round": [1, 1], "layer": ["a", "b"], "weight_norm": np.float32([1.5, 2.5])})
    log.add(1, [table])
    log.flush()
    (path,) = (tmp_path / "diagnostics").iterdir()
    noticed = 0
    for position in range(path.stat().st_size):
        flip_a_bit(path, position)
        try:
            assert diagnostics.read_table(epath.Path(path)).to_pydict() == table.to_pydict()
        except InputError:
            noticed += 1
        flip_a_bit(path, position)
    assert noticed > 100


@pytest.mark.parametrize("damage", [cut, flip_a_bit, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, finished, original, caplog):
    damage(finished / "checkpoints/4.npz")
    (finished / "status.json").write_text('{"state": "unfinished"}')
    tiny.run(finished)
    assert "4.npz is damaged" in caplog.text
    tiny.assert_same_run(finished, original)
    assert checkpoints.restore(epath.Path(finished)).round == 4


def test_with_every_checkpoint_damaged_nothing_is_overwritten(finished):
    for path in (finished / "checkpoints").iterdir():
        cut(path)
    with pytest.raises(InputError, match="Every checkpoint"):
        tiny.run(finished, {"rounds": 5})
    assert len(experiment.load(finished).metrics) == 4


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = epath.Path(tmp_path / "metrics.jsonl")
    files.write(path, b"old")

    def write_half(self, content):
        Path(self).write_bytes(content[:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", write_half)
    with pytest.raises(OSError, match="No space"):
        files.write(path, b"new content")
    assert tiny.files(tmp_path) == {tmp_path / "metrics.jsonl": b"old"}


def test_a_refused_write_names_its_cause_and_keeps_the_checkpoint_before(tmp_path):
    folder, weights = epath.Path(tmp_path), np.random.default_rng(0).random(500_000)
    checkpoints.save(folder, checkpoints.Checkpoint(1, {"w": weights}, []))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"^Round 2 could not be saved in .*: File too large$"):
            checkpoints.save(folder, checkpoints.Checkpoint(2, {"w": -weights}, []))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["1.npz"]
    np.testing.assert_array_equal(checkpoints.restore(folder).arrays["w"], weights)
