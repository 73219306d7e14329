#!/usr/bin/env bash
# Trains in a Slurm allocation. Submit it with the environment that has rlcore active:
#
#   sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh launch/torchrun.sh RECIPE [key=value ...]
#   sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh launch/ray.sh RECIPE rollout.placement=separate
#
# Shortly before the job's time is up, the run saves, and the job is requeued to continue in the same run folder.
# Tried under Slurm 22.05, on one node without GPUs.
#
#SBATCH --job-name=rlcore
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?submit this script with sbatch}" "${2:?give launch/torchrun.sh or launch/ray.sh, then a recipe}"
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=$(getent ahostsv4 "${hosts[0]}" | awk '$1 !~ /^127\./ && !found++ { print $1 }')
export NODES=$SLURM_JOB_NUM_NODES
export HEAD=${HEAD:-${address:-${hosts[0]}}:$((20000 + SLURM_JOB_ID % 10000))} # jobs on one node get different ports

if [[ -z ${SLURM_JOB_END_TIME:-} ]]; then # Slurm sets it since 23.02
    end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
    export SLURM_JOB_END_TIME=$end
fi
requeue=$(mktemp --directory) # the controller runs on this node too
export RLCORE_REQUEUE_FILE=$requeue/wanted
trap 'rm -rf "$requeue"' EXIT
trap : TERM # when this script ends, Slurm kills the ranks, which may be saving

# shellcheck disable=SC2016 # each node expands its own number
srun --kill-on-bad-exit=1 --cpu-bind=none bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' bash "$@" && status=0 || status=$?
if [[ -e $RLCORE_REQUEUE_FILE ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
