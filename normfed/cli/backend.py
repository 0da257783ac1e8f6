"""Sets up devices and processes. Only the launcher does this, and before any array exists."""

import importlib.util
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax
from absl import flags, logging

from normfed.errors import InputError

_CPU_DEVICES = flags.DEFINE_integer(
    "cpu_devices", None, "CPU devices in this process. Default: one a core, up to 16.", 1
)
_REQUIRE_ACCELERATOR = flags.DEFINE_bool(
    "require_accelerator", False, "Refuse to fall back to the CPU."
)
_COMPILATION_CACHE = flags.DEFINE_bool(
    "compilation_cache", True, "Keep compiled programs in $NORMFED_CACHE (~/.cache/normfed)."
)
_COORDINATOR = flags.DEFINE_string(
    "coordinator_address", None, "HOST:PORT of process 0. Not needed under Slurm or on Cloud TPU."
)
_NUM_PROCESSES = flags.DEFINE_integer("num_processes", None, "Processes in the job.", 1)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "This process's number, from 0.", 0)
_HEARTBEAT = flags.DEFINE_integer(
    "heartbeat_timeout", 100, "Seconds of silence after which a process counts as dead.", 1
)

# By default XLA aborts when a CPU device waits 40 s for another, as it does for a larger client.
_LONG_TIMEOUTS = " ".join(
    f"--xla_cpu_collective_{name}_seconds=86400"
    for name in ("call_warn_stuck_timeout", "call_terminate_timeout", "timeout")
)


def start() -> None:
    os.environ["XLA_FLAGS"] = f"{_LONG_TIMEOUTS} {os.environ.get('XLA_FLAGS', '')}"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jax.config.update("jax_num_cpu_devices", _CPU_DEVICES.value or min(cores or 1, 16))
    if _COMPILATION_CACHE.value and not jax.config.values["jax_compilation_cache_dir"]:
        cache = Path(os.environ.get("NORMFED_CACHE", "~/.cache/normfed")).expanduser()
        jax.config.update("jax_compilation_cache_dir", str(cache / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        _delete_damaged_entries(cache / "xla")
    _join_processes()
    if _REQUIRE_ACCELERATOR.value and jax.default_backend() == "cpu":
        raise InputError(
            "--require_accelerator is set, but JAX found only the CPU. In a clone, install "
            'the matching extra: pip install ".[cuda]" or ".[tpu]".'
        )


def _delete_damaged_entries(cache: Path) -> None:
    """JAX warns of an entry that it cannot read, but never replaces it. Once it is gone, JAX does.

    The warning names the program and not its file, so all entries of that name are deleted.
    """
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        found = re.match(
            r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
        )
        if not found:
            return show(message, *args, **kwargs)
        try:
            for path in cache.glob(f"{found[1]}-*"):
                path.unlink(missing_ok=True)
            logging.warning("An entry in %s was damaged. It is compiled and stored again.", cache)
        except OSError:
            logging.warning("An entry in %s is damaged. Delete that folder to mend it.", cache)

    warnings.showwarning = delete_or_show


def _join_processes() -> None:
    # JAX would catch SIGTERM for its own preemption protocol. Here process 0 saves by itself.
    jax.config.update("jax_enable_preemption_service", False)
    address, count, index = given = _COORDINATOR.value, _NUM_PROCESSES.value, _PROCESS_ID.value
    if given != (None, None, None):
        if address is None or count is None or index is None or index >= count:
            raise InputError(
                "Give --coordinator_address, --num_processes and --process_id together, with the "
                "id below the number of processes."
            )
        loopback = address.startswith(("localhost:", "127.", "[::1]"))
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if loopback else None,  # None binds every interface.
            heartbeat_timeout_seconds=_HEARTBEAT.value,
        )
    elif _in_slurm_job_step() or _on_tpu_host():
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT.value)


def _in_slurm_job_step() -> bool:
    """Whether `srun` started this as one of several tasks. A lone task keeps its node's GPUs."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def _on_tpu_host() -> bool:
    if os.environ.get("JAX_PLATFORMS") == "cpu" or importlib.util.find_spec("libtpu") is None:
        return False
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
