#!/usr/bin/env bash
# Trains under torchrun. Run it on every node, with the environment that has rlcore active.
#
#   launch/torchrun.sh RECIPE [key=value ...]                                    one node, on loopback only
#   NODES=2 NODE_RANK=0 HEAD=10.0.0.1:29500 launch/torchrun.sh RECIPE [...]      on each node, with its own NODE_RANK
#
# HEAD is node 0's address and a free port. RANKS_PER_NODE is the number of GPUs, or 1 without any.
# After a rank's failure, torchrun starts all of them anew, up to MAX_RESTARTS times (default 3).
set -euo pipefail

# The seconds that torchrun gives its ranks after a signal, in which they save. Its own default is 30, and older
# releases such as 2.11 have no other. A scheduler may kill them sooner.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-300}

ranks=${RANKS_PER_NODE:-$(python -c 'import torch; print(torch.cuda.device_count() or 1)')}
if [[ ${NODES:-1} == 1 ]]; then
    torchrun=(rlcore.cluster.torchrun) # on loopback, and on a port that the kernel picks
else
    : "${NODE_RANK:?set it to the number of this node, from 0}" "${HEAD:?set it to HOST:PORT of node 0}"
    torchrun=(torch.distributed.run --nnodes="$NODES" --node-rank="$NODE_RANK")
    torchrun+=(--master-addr="${HEAD%:*}" --master-port="${HEAD##*:}")
fi
exec python -m "${torchrun[@]}" --nproc-per-node="$ranks" --max-restarts="${MAX_RESTARTS:-3}" \
    -m rlcore train "$@"
