#!/usr/bin/env bash
# A Slurm job. Copy it, set the sizes, and submit it with the arguments of `switchyard`:
#
#   sbatch slurm.sbatch train job.yaml --parallelism.expert_parallel_degree 4
#
# SWITCHYARD is the program, if it is not on PATH. Every node must see it, the job, the data and
# job.dump_folder.
#
# Five minutes before the time limit the ranks are signalled. They save and exit with 75, and the
# job goes back into the queue to resume. Allow for a step and a save.
#
#SBATCH --job-name=switchyard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
##SBATCH --gpus-per-node=4 # One for each task. Remove the first # to use it.
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A job that saves nothing within one allocation would go round for ever. Raise this for a run that
# needs more allocations. Slurm counts its own requeues too, as after pre-emption.
max_requeues=20

# With PMIx the ranks use MPI. Without it they meet at the first node, and use Gloo.
# `srun --mpi=list` names the plugin even where its library is missing, so try it.
mpi=none
if srun --mpi=pmix --nodes=1 --ntasks=1 true 2>/dev/null; then
  mpi=pmix
fi

# After scancel or pre-emption, Slurm decides whether the job runs again. This script only waits for
# the save.
reason=none
trap 'reason=cancelled' TERM
trap 'reason=time; scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1

# Some versions of srun do not inherit --cpus-per-task.
srun --mpi="$mpi" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  "${SWITCHYARD:-switchyard}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do # A trap ends a wait early.
  wait "$step" || true
done
status=0
wait "$step" || status=$?

# When time is up, 75 is not the only good end: ranks that are still reading their data die of the
# signal, and srun reports a rank that it killed for being slow to exit before all the others.
if [[ $reason == time && $status != [02] || $reason == none && $status == 75 ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "not requeued: max_requeues=$max_requeues is reached; submit the job again to go on" >&2
  fi
fi
exit "$status"
