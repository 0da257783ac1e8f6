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

# Slurm requeues a preempted job by itself, but not one that runs out of time. A requeue sends
# SIGTERM, on which normfed saves.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

# One task for each GPU: JAX gives a task the GPU of its number on the node.
srun --kill-on-bad-exit .venv/bin/python launch.py --require_accelerator "$@" &
wait $!
