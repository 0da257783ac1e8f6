"""Slurm, GPUs and TPU hosts, as environment variables and stand-ins. No process is joined."""

import importlib.util
import math
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from absl import flags

from normfed.cli import backend, clusters
from normfed.errors import InputError

ROOT = Path(__file__).parents[2]
CACHE = "jax_compilation_cache_dir"
TWO_NODES = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs `backend.start` against a stand-in for JAX, and returns what it asked of that."""

    def start(*words, platform="cpu", processes=(0, 1), config=(), failure=None, **environment):
        values = {CACHE: None, "jax_platforms": None, **dict(config)}
        initialize = mock.Mock(side_effect=failure)
        monkeypatch.setattr(jax.distributed, "initialize", initialize)
        monkeypatch.setattr(clusters, "on_tpu_host", lambda: platform == "tpu")
        flags.FLAGS.unparse_flags()
        flags.FLAGS(["launch.py", *words])
        with (
            mock.patch.dict(os.environ, {"NORMFED_CACHE": str(tmp_path)} | environment, clear=True),
            mock.patch.multiple(
                jax,
                config=SimpleNamespace(values=values, update=values.__setitem__),
                default_backend=lambda: platform,
                process_count=lambda: len(set(processes)),
                devices=lambda: [SimpleNamespace(process_index=i) for i in processes],
            ),
        ):
            backend.start()
            xla_flags = os.environ.get("XLA_FLAGS", "")
        joined = initialize.call_args and initialize.call_args.kwargs
        return SimpleNamespace(config=values, joined=joined, xla_flags=xla_flags)

    yield start
    flags.FLAGS.unparse_flags()
    flags.FLAGS.mark_as_parsed()


@pytest.mark.parametrize(
    ("layout", "task", "environment", "expected"),
    [
        ("1(x2)", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, []),
        ("1(x2)", 0, {}, []),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [3]),
        ("2(x2)", 1, {"ROCR_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        ("1,2(x3)", 0, {"SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        ("4", 3, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "4"}, []),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "a100:2"}, []),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "cpu=1,gres/gpu=2"}, []),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1"}, [1]),
        ("4", 3, {"CUDA_VISIBLE_DEVICES": "0,1"}, [1]),
        ("4", 3, {}, None),
        ("1(x2)", 0, {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("1(x2)", 0, {"OMPI_COMM_WORLD_SIZE": "8"}, None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus(start, layout, task, environment, expected):
    step = TWO_NODES | {"SLURM_STEP_TASKS_PER_NODE": layout, "SLURM_LOCALID": str(task)}
    assert start(**step, **environment).joined["local_device_ids"] == expected


def test_jax_takes_an_empty_list_of_gpus_for_all(monkeypatch):
    from jax._src import distributed

    monkeypatch.setattr(distributed, "_jax", mock.Mock())  # It would open the connections.
    monkeypatch.setattr(distributed.config, "update", update := mock.Mock())
    distributed.State().initialize("localhost:1", 2, 1, [], "deactivate")
    update.assert_not_called()
    distributed.State().initialize("localhost:1", 2, 1, [2, 3], "deactivate")
    update.assert_any_call("jax_cuda_visible_devices", "2,3")


def test_idle_gpus_get_a_warning(start, caplog):
    start(**TWO_NODES | {"SLURM_STEP_TASKS_PER_NODE": "3", "CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert "4 GPUs do not divide among a node's 3 tasks" in caplog.text


@pytest.mark.parametrize(("visible", "warns"), [("0", True), ("0,1", False)])
def test_gpus_that_slurm_hides_from_each_other_get_a_warning(start, caplog, visible, warns):
    step = TWO_NODES | {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_GPUS_PER_TASK": "1"}
    start(**step, CUDA_VISIBLE_DEVICES=visible)
    assert ("srun --gpu-bind=none" in caplog.text) == warns


def test_processes_with_unequal_devices_are_refused(start):
    with pytest.raises(InputError, match="from 1 to 2 devices"):
        start(processes=(0, 0, 1), **TWO_NODES)


@pytest.mark.parametrize(
    ("environment", "joins"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_SKIP_MDS_QUERY": "1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({}, True),
    ],
)
def test_a_lone_tpu_host_looks_for_no_others(start, environment, joins):
    assert bool(start(platform="tpu", **environment).joined) == joins


def test_a_flag_runs_a_process_alone(start):
    assert not start("--num_processes=1", platform="tpu").joined
    assert not start("--num_processes=1", **TWO_NODES).joined


def test_a_failure_to_join_names_the_way_out(start):
    with pytest.raises(InputError, match=r"no such host\n.*--num_processes=1"):
        start(platform="tpu", failure=RuntimeError("no such host"))
    with pytest.raises(InputError, match="HOST:PORT"):
        start("--coordinator_address=localhost", "--num_processes=2", "--process_id=0")


@pytest.mark.parametrize(
    ("words", "platforms", "is_set"),
    [
        ([], None, True),
        ([], "cpu", True),
        ([], "tpu,cpu", False),  # JAX sets this by itself on a TPU host.
        ([], "cuda", False),
        (["--require_accelerator"], None, False),
    ],
)
def test_the_cpu_flags_are_for_the_cpu(start, words, platforms, is_set):
    started = start(*words, platform="gpu", config={"jax_platforms": platforms}, XLA_FLAGS="--own")
    assert ("--xla_cpu_" in started.xla_flags) == is_set
    assert started.xla_flags.endswith("--own")


@pytest.mark.parametrize(
    ("platforms", "installed", "is_set"),
    [
        (None, ["jax_plugins"], True),
        ("cuda", [], True),
        (None, [], False),
        ("cpu", ["jax_plugins"], False),
        ("tpu,cpu", ["jax_plugins"], False),
        (None, ["jax_plugins", "libtpu"], False),
    ],
)
def test_the_gpu_flags_are_for_gpus(start, monkeypatch, platforms, installed, is_set):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in installed)
    started = start("--require_accelerator", platform="gpu", config={"jax_platforms": platforms})
    assert ("first_collective_call_terminate_timeout_seconds=86400" in started.xla_flags) == is_set


@pytest.mark.slow
def test_xla_knows_the_gpu_flags(start):
    """It would end the process at an unknown one."""
    flags = start(platform="gpu", config={"jax_platforms": "cuda"}).xla_flags
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    code = "import jax; jax.numpy.ones(2) + 1"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_the_cpu_is_added_to_the_platforms_for_callbacks_but_never_trains_instead(start):
    for given, used in [("cuda", "cuda,cpu"), ("tpu,cpu", "tpu,cpu"), (None, None)]:
        assert (
            start(platform="gpu", config={"jax_platforms": given}).config["jax_platforms"] == used
        )
    with pytest.raises(InputError, match="JAX_PLATFORMS=cuda is set, but JAX found only the CPU"):
        start(platform="cpu", config={"jax_platforms": "cuda"})


def test_only_several_gpu_processes_go_without_the_cache(start, tmp_path, caplog):
    assert start(platform="gpu", **TWO_NODES).config[CACHE] is None
    assert start(platform="gpu").config[CACHE] == str(tmp_path / "xla")
    assert start(platform="tpu").config[CACHE] == str(tmp_path / "xla")
    assert start(platform="gpu", config={CACHE: "own"}, **TWO_NODES).config[CACHE] == "own"
    assert "unless all its hosts share the cache in own" in caplog.text


def test_xla_keeps_no_cache_of_its_own_unless_asked(start):
    name = "jax_persistent_cache_enable_xla_caches"
    assert name in jax.config.values
    assert start().config[name] == "none"
    assert name not in start(**{name.upper(): "all"}).config


def test_a_read_only_cache_is_only_read(start, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=OSError("read-only")))
    config = start().config
    assert config[CACHE] == str(tmp_path / "xla")
    assert config["jax_persistent_cache_min_compile_time_secs"] == math.inf
    assert "Not storing compiled programs (read-only)" in caplog.text


def test_a_cache_that_cannot_be_created_is_not_used(start, tmp_path):
    (tmp_path / "file").touch()
    assert start(NORMFED_CACHE=str(tmp_path / "file")).config[CACHE] is None


def submit(script, folder, **environment):
    """The fake `srun` runs until the fake `scontrol` is called, which prints its arguments."""
    commands = {
        "srun": "echo started; for _ in $(seq 500); do [ -e requeued ] && exit; sleep 0.01; done",
        "scontrol": 'echo "$@"; touch requeued',
    }
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment["PATH"] = f"{folder}:{os.environ['PATH']}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        ["bash", ROOT / "cluster" / script], cwd=folder, env=environment, **options
    )


@pytest.mark.parametrize(
    ("script", "in_array", "requeued"),
    [("sweep.sbatch", True, "70_5"), ("run.sbatch", True, "70_5"), ("run.sbatch", False, "70")],
)
def test_a_job_out_of_time_requeues_only_itself(script, in_array, requeued, tmp_path):
    array = {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "5"} if in_array else {}
    with submit(script, tmp_path, SLURM_JOB_ID="70", **array) as job:
        assert job.stdout.readline() == "started\n"
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.read() == f"requeue {requeued}\n"


def test_a_sweep_without_an_array_says_so(tmp_path):
    with submit("sweep.sbatch", tmp_path, SLURM_JOB_ID="70") as job:
        assert "--array=0-N" in job.stdout.read()
    assert job.returncode
