#!/bin/bash
# A sweep as a job array, one GPU for each run. The array must be as long as the sweep:
#   sbatch --array=0-5 cluster/sweep.sbatch --config=paper_cnn --workdir=runs/cnn \
#       --sweep=model.norm=batch,layer --sweep=seed=0,1,2
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

: "${SLURM_ARRAY_TASK_ID:?submit this script with --array=0-N, for a sweep of N + 1 runs}"

# In one task SLURM_JOB_ID is the id of the whole array, so it would requeue every task.
trap 'scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; wait $!; exit' USR1

srun .venv/bin/python launch.py --require_accelerator --sweep_index="$SLURM_ARRAY_TASK_ID" "$@" &
wait $!
