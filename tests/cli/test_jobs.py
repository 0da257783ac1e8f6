"""Real processes, really killed. They talk over loopback only."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from normfed import experiment, report
from tests.experiment import tiny

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FIELDS = tiny.FIELDS | {
    "rounds": 60,
    "eval_every": 20,
    "checkpoint_every": 4,
    "statistics.policy": "fedbn",
    "client.correction": "own_scaffold",
    "client.learning_rate": 0.01,
    "server.optimizer": "momentum",
    "server.momentum": 0.5,
}
RUN = "seed=0"  # as the one run of a sweep, a job spends no time on a report


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def start(cache):
    environment = os.environ | {"NORMFED_CACHE": str(cache)}
    environment["JAX_PLATFORMS"] = "cpu"
    jobs = []

    def start(folder, *words):
        command = [sys.executable, "launch.py", f"--workdir={folder}", "--cpu_devices=2"]
        command += [f"--config.{name}={value}" for name, value in FIELDS.items()]
        command += [f"--sweep={RUN}", "--sweep_index=0", "--plugin=tests/cli/plugin.py", *words]
        options = {"cwd": ROOT, "env": environment, "stderr": subprocess.PIPE, "text": True}
        jobs.append(subprocess.Popen(command, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        job.wait()
        job.stderr.close()


def finish(job, code=0):
    log = job.communicate(timeout=300)[1]
    assert job.returncode == code, log
    return log


def start_two(start, folder, *words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}"
    common = address, "--num_processes=2", "--cpu_devices=1", "--heartbeat_timeout=10"
    return [start(folder / str(i), *common, f"--process_id={i}", *words) for i in (0, 1)]


def wait_for(job, folder, pattern):
    deadline = time.monotonic() + 300
    while not any((folder / RUN / "checkpoints").glob(pattern)):
        assert job.poll() is None, job.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture(scope="module")
def uninterrupted(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    assert "on backend cpu, 2 x cpu" in finish(start(folder))
    return folder / RUN


def test_a_kill_during_a_save_and_a_sigterm_change_no_byte(start, uninterrupted, tmp_path):
    job = start(tmp_path)
    wait_for(job, tmp_path, "*8.npz*")  # The save's temporary file appears first.
    job.kill()
    finish(job, -signal.SIGKILL)

    job = start(tmp_path)
    wait_for(job, tmp_path, "2[48].npz")
    job.terminate()
    log = finish(job, 128 + signal.SIGTERM)
    saved = len(tiny.rows(tmp_path / RUN))
    assert f"Stopped and saved at round {saved}." in log

    assert f"from round {saved} " in finish(start(tmp_path))
    tiny.assert_same_run(tmp_path / RUN, uninterrupted)


def test_two_processes_match_one_and_resume_after_one_is_killed(start, uninterrupted, tmp_path):
    # The second process gets a folder of its own, whose files would stop it if it read them.
    unreadable = tmp_path / "1" / RUN
    unreadable.mkdir(parents=True)
    for name in ("config.json", "status.json", "metrics.jsonl", "model.msgpack"):
        (unreadable / name).write_text("damaged")
    before = tiny.files(tmp_path / "1")

    def start_both():
        # With streaming, each process feeds only its own device.
        return start_two(start, tmp_path, "--config.compute.stream")

    leader, worker = start_both()
    wait_for(leader, tmp_path / "0", "[48].npz")
    worker.kill()
    leader.communicate(timeout=120)
    assert leader.returncode != 0

    leader, worker = start_both()
    assert "from round 0 " not in finish(leader)
    finish(worker)
    assert tiny.files(tmp_path / "1") == before
    two, one = experiment.load(tmp_path / "0" / RUN), experiment.load(uninterrupted)
    assert [row["round"] for row in two.metrics] == list(range(1, 61))
    tables = (report.load_clients(each.workdir).drop(columns="run") for each in (two, one))
    pd.testing.assert_frame_equal(*tables, rtol=1e-3)
    assert two.metrics[-1] | {"seconds": 0} == pytest.approx(
        one.metrics[-1] | {"seconds": 0}, rel=1e-3
    )
    trees = ((result.variables, result.client_variables) for result in (two, one))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *trees)


def test_two_processes_tune_a_private_run_as_one_does(start, tmp_path):
    fields = "rounds=2 statistics.policy=average client.correction=none server.average_decay=0.5"
    fields += " data.validation_fraction=0.1 privacy.noise_multiplier=0.5"
    words = [f"--config.{field}" for field in fields.split()] + ["--tune=privacy.clip_norm=0.01,1"]
    for job in [*start_two(start, tmp_path, *words), start(tmp_path / "one", *words)]:
        finish(job)
    two, one = (report.load_metrics(tmp_path / name) for name in ("0", "one"))
    assert len(one) == 4
    for metric in "train/loss", "validation/loss", "privacy/epsilon":
        np.testing.assert_allclose(two[metric], one[metric], rtol=1e-3)


def test_any_failure_of_the_leader_ends_the_other_process(start, tmp_path):
    plugin = tmp_path / "failing.py"
    plugin.write_text(
        "from normfed.experiment import resume\nresume.next_record = lambda *_: 1 / 0\n"
    )
    leader, worker = start_two(start, tmp_path, f"--plugin={plugin}")
    assert "first process failed: ZeroDivisionError" in finish(worker, 1)
    assert "in <lambda>" in finish(leader, 1)


def test_an_accelerator_can_be_required(start, tmp_path):
    assert "found only the CPU" in finish(start(tmp_path, "--require_accelerator"), 1)


def test_a_cut_entry_in_the_compilation_cache_is_replaced(start, uninterrupted, cache, tmp_path):
    for path in (cache / "xla").glob("*-cache"):
        path.write_bytes(path.read_bytes()[:100])
    assert "compiled and stored again" in finish(start(tmp_path / "a", "--config.rounds=1"))
    log = finish(start(tmp_path / "b", "--config.rounds=1"))
    assert "damaged" not in log and "Error reading" not in log
