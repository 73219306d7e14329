#!/usr/bin/env bash
# Trains in a Slurm allocation. Submit it with the environment that has rlcore active:
#
#   sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh launch/torchrun.sh RECIPE [key=value ...]
#   sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh launch/ray.sh RECIPE rollout.placement=separate
#
# Shortly before the job's time is up, the run saves, and the job is requeued to continue in the same run folder.
# `scancel --signal=TERM JOB` lets it save in its own time. A plain `scancel` kills it after KillWait, often 30 seconds.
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
export NODES=$SLURM_JOB_NUM_NODES

# The first IPv4 address of a name or a number that is not loopback, or nothing.
address_of() {
    getent ahostsv4 "$1" | awk '$1 !~ /^127\./ && !found++ { print $1 }' || true
}

if [[ -z ${HEAD:-} ]] && ((NODES > 1)); then
    address=$(address_of "${hosts[0]}")
    if [[ -z $address ]]; then # Slurm's name for a node need not be a host name
        node_addr=$(scontrol show node "${hosts[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        address=$(address_of "$node_addr")
    fi
    if [[ -z $address ]] && getent hosts "${hosts[0]}" >/dev/null; then
        address=${hosts[0]} # it is loopback or IPv6 here, and the other nodes may know better
    fi
    if [[ -z $address ]]; then
        echo "error: the first node's name, ${hosts[0]}, does not resolve; set HEAD to its IP address and a free port" >&2
        exit 1
    fi
    export HEAD=$address:$((20000 + SLURM_JOB_ID % 10000)) # jobs on one node get different ports
fi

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
