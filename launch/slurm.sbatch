#!/usr/bin/env bash
# A Slurm job. Copy it, set the sizes, and submit it with the arguments of `switchyard`:
#
#   sbatch slurm.sbatch train job.yaml --parallelism.expert_parallel_degree 4
#
# SWITCHYARD is the program, if it is not on PATH. Every node must see it, the job and the data.
#
#SBATCH --job-name=switchyard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
##SBATCH --gpus-per-node=4 # One for each task. Remove the first # to use it.
#SBATCH --time=24:00:00
set -euo pipefail

# With PMIx the ranks use MPI. Without it they meet at the first node, and use Gloo.
# `srun --mpi=list` names the plugin even where its library is missing, so try it.
mpi=none
if srun --mpi=pmix --nodes=1 --ntasks=1 true 2>/dev/null; then
  mpi=pmix
fi

# Some versions of srun do not inherit --cpus-per-task.
exec srun --mpi="$mpi" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  "${SWITCHYARD:-switchyard}" "$@"
