#!/bin/sh
#SBATCH --job-name=orch
#SBATCH --nodes=2
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# Two minutes before the time limit, Slurm sends USR1 to this script alone, and orch passes it to every rank.
# Keep this line only if the training script handles USR1: by default that signal ends a process.
#SBATCH --signal=B:USR1@120

# exec, so that orch and not this shell gets Slurm's signals.
exec orch submit --slurm job.yaml --report "report-$SLURM_JOB_ID.json"
