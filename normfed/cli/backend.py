"""Sets up devices and processes. Only the launcher does this, and before any array exists."""

import collections
import gc
import os
import re
from typing import Any

import jax
from absl import flags, logging

from normfed.cli import clusters, compilation_cache
from normfed.errors import InputError
from normfed.federated.parallel import timeouts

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
_NUM_PROCESSES = flags.DEFINE_integer(
    "num_processes", None, "Processes in the job. 1 runs alone, even under Slurm or on a TPU.", 1
)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "This process's number, from 0.", 0)
_HEARTBEAT = flags.DEFINE_integer(
    "heartbeat_timeout", 100, "Seconds of silence after which a process counts as dead.", 1
)


def start() -> None:
    _trace_quickly()
    timeouts.lift(may_use_cpu=not _REQUIRE_ACCELERATOR.value)
    platforms = jax.config.values["jax_platforms"]
    rules_out_cpu = bool(platforms) and "cpu" not in platforms.split(",")
    if rules_out_cpu:  # The checks of a model have callbacks, which JAX runs on a CPU device.
        jax.config.update("jax_platforms", f"{platforms},cpu")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jax.config.update("jax_num_cpu_devices", _CPU_DEVICES.value or min(cores or 1, 16))
    several = _join_processes() and jax.process_count() > 1
    compilation_cache.set_up(_COMPILATION_CACHE.value, several and jax.default_backend() == "gpu")
    if (_REQUIRE_ACCELERATOR.value or rules_out_cpu) and jax.default_backend() == "cpu":
        demand = f"JAX_PLATFORMS={platforms}" if rules_out_cpu else "--require_accelerator"
        raise InputError(
            f"{demand} is set, but JAX found only the CPU. In a clone, install "
            'the matching extra: pip install ".[cuda]" or ".[tpu]".'
        )
    if several:
        _check_equal_devices()


def _trace_quickly() -> None:
    # Tracing makes millions of objects, and Python would search them for cycles far too often.
    gc.freeze()
    gc.set_threshold(20_000)
    # Only a profiler would show the Python lines that JAX attaches to each compiled operation.
    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)


def _check_equal_devices() -> None:
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:
        raise InputError(
            f"The processes have from {min(counts.values())} to {max(counts.values())} devices. "
            "Give each the same number of GPUs, or the same --cpu_devices."
        )


def _join_processes() -> bool:
    """Connects to the job's other processes. Returns False if there can be none."""
    # JAX would catch SIGTERM for its own preemption protocol. Here process 0 saves by itself.
    jax.config.update("jax_enable_preemption_service", False)
    address, count, index = given = _COORDINATOR.value, _NUM_PROCESSES.value, _PROCESS_ID.value
    if count == 1 and not index:
        return False
    if given != (None, None, None):
        if address is None or count is None or index is None or index >= count:
            raise InputError(
                "Give --coordinator_address, --num_processes and --process_id together, with the "
                "id below the number of processes."
            )
        if not re.fullmatch(r".+:\d+", address):
            raise InputError(f"--coordinator_address={address} is not of the form HOST:PORT.")
        loopback = address.startswith(("localhost:", "127.", "[::1]"))
        _connect(
            coordinator_address=address,
            num_processes=count,
            process_id=index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if loopback else None,  # None binds every interface.
        )
    elif clusters.in_slurm_job_step():
        _connect(local_device_ids=clusters.gpus_of_slurm_task())
    elif clusters.on_tpu_host() and not clusters.tpu_host_is_alone():
        _connect()
    else:
        return False
    return True


def _connect(**options: Any) -> None:
    # The advice comes first, because XLA may end the process itself when the wait runs out.
    logging.info("Waiting for the job's other processes. --num_processes=1 runs this one alone.")
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT.value, **options)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Could not join the job's other processes: {' '.join(str(error).split())[:200]}\n"
            "Check --coordinator_address, or pass --num_processes=1 to run alone."
        ) from error
