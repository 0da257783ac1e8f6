"""What the environment says about a Slurm job or a TPU host. Nothing here starts JAX.

- One Slurm task on a node gets all its GPUs. Several get equal shares of `--gres=gpu:N`, with a
  warning if they do not divide.
- Under `--gpus-per-task=N` start the tasks with `srun --gpu-bind=none`, as `cluster/run.sbatch`
  does. Otherwise Slurm hides each task's GPUs from the others on its node, and NCCL fails with
  "invalid device ordinal". A task that sees only its own GPUs takes them, and warns of this.
- Under `JAX_LOCAL_DEVICE_IDS=0,1` a task gets those.
- A TPU host that lists only itself in `TPU_PROCESS_ADDRESSES` or `TPU_WORKER_HOSTNAMES`, as on
  Kaggle, looks for no others.
"""

import importlib.util
import os
import re
from pathlib import Path

from absl import logging


def in_slurm_job_step() -> bool:
    """Whether `srun` started this as one of several tasks. A lone task keeps its node's GPUs."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def gpus_of_slurm_task() -> list[int] | None:
    """This task's GPUs, numbered among those it sees. Empty means all, and None is JAX's choice.

    JAX takes the one GPU with the task's number on its node. That leaves GPUs idle where there are
    fewer tasks, and names a missing one where Slurm shows each task only its own.
    """
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    # Under `mpirun`, Slurm's tasks are MPI's daemons and not these processes.
    if not layout or os.environ.get("JAX_LOCAL_DEVICE_IDS") or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return None
    # "4(x2),3" stands for three nodes. The fullest sets the share, which must be equal for all.
    tasks = max(int(part.partition("(")[0]) for part in layout.split(","))
    visible = _visible_gpus()
    if tasks == 1:
        return []
    if 0 < visible <= _gpus_per_task():
        # Whether the other GPUs are out of reach too depends on the site, so this is no refusal.
        logging.warning(
            "Slurm shows this task only its own GPUs, so NCCL may fail to reach the node's others. "
            "If it does, start the tasks with srun --gpu-bind=none."
        )
        return []
    if not visible:
        return None
    share = max(visible // tasks, 1)
    if visible % tasks:
        logging.warning(
            "%d GPUs do not divide among a node's %d tasks, so each task uses %d. Set "
            "--ntasks-per-node to a divisor of the GPUs.",
            *(visible, tasks, share),
        )
    first = int(os.environ.get("SLURM_LOCALID", "0")) * share % visible
    return list(range(first, first + share))


def _visible_gpus() -> int:
    """The number of GPUs that this task sees, or 0 if Slurm does not say."""
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if listed := os.environ.get(name):
            return len(listed.split(","))
    return int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def _gpus_per_task() -> int:
    """Slurm writes the request as "2" or "a100:2", or within a list like "cpu=4,gres/gpu=2"."""
    requests = [os.environ.get("SLURM_GPUS_PER_TASK", "")]
    requests += [r for r in os.environ.get("SLURM_TRES_PER_TASK", "").split(",") if "gpu" in r]
    counts = (re.search(r"(?:^|[:=])(\d+)$", request) for request in requests)
    return max((int(count[1]) for count in counts if count), default=1)


def on_tpu_host() -> bool:
    if os.environ.get("JAX_PLATFORMS") == "cpu" or importlib.util.find_spec("libtpu") is None:
        return False
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))


def tpu_host_is_alone() -> bool:
    """Whether the environment rules out other hosts. If it does not, JAX has to ask the cloud.

    A lone host may list itself as "local", which JAX would try to resolve for five minutes.
    """
    if int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return False
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES"))
    return "TPU_SKIP_MDS_QUERY" in os.environ if hosts is None else "," not in hosts
