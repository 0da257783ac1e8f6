#!/bin/bash
# One run on two nodes, which goes on after preemption and past the time limit:
#   sbatch cluster/run.sbatch --config=paper_resnet18 --workdir=runs/resnet18
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# In an array, SLURM_JOB_ID can stand for all the tasks.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}

# Slurm requeues a preempted job by itself, but not one that runs out of time. A requeue sends
# SIGTERM, on which normfed saves.
trap 'scontrol requeue "${job:-$SLURM_JOB_ID}"; wait $!; exit' USR1

# The tasks of a node share its GPUs equally, so any divisor of their number will do. NCCL
# needs each task to see them all, which --gpus-per-task would prevent without --gpu-bind=none.
srun --gpu-bind=none --kill-on-bad-exit .venv/bin/python launch.py --require_accelerator "$@" &
wait $!
