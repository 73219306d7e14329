#!/usr/bin/env bash
# Trains on a Ray cluster that lasts for one run. Run it on every node, with the environment that has rlcore active.
#
#   launch/ray.sh RECIPE [key=value ...]                                   one node
#   NODES=2 NODE_RANK=0 HEAD=10.0.0.1:6379 launch/ray.sh RECIPE [...]      on each node, with its own NODE_RANK
#
# HEAD is node 0's address and a free port. Only node 0's exit status tells how the run went.
# After SIGTERM, the other nodes stay until node 0 has saved, for at most WAIT_SECONDS (default 300).
# A scheduler may kill them sooner.
# RANKS_PER_NODE limits the ranks of a node without GPUs.
# Every node needs the same token: a shared ~/.ray/auth_token, which node 0 makes if need be, or RAY_AUTH_TOKEN.
set -euo pipefail

if [[ ${NODES:-1} == 1 ]]; then
    exec python -m rlcore train "$@"
fi
: "${NODE_RANK:?set it to the number of this node, from 0}" "${HEAD:?set it to HOST:PORT of node 0}"
host=${HEAD%:*} port=${HEAD##*:} wait_seconds=${WAIT_SECONDS:-300}
[[ $host =~ ^[0-9.]+$ ]] || host=$(getent ahostsv4 "$host" | awk '$1 !~ /^127\./ && !found++ { print $1 }' || true)
: "${host:?HEAD resolves to no address that other nodes can reach; give the IP address of node 0}"

ray_home=$(mktemp -d) # rlcore.compat.ray_start says why Ray gets its own
export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token

# `ray stop` would end every Ray on this machine, other people's too.
clean_up() {
    if [[ -n ${trainer:-} ]] && kill "$trainer" 2>/dev/null; then wait "$trainer" || true; fi
    if [[ -n ${node:-} ]]; then kill -KILL -- "-$node" 2>/dev/null || true; fi
    rm -rf "$ray_home"
}
trap clean_up EXIT

start_ray() {
    if [[ -z ${RAY_AUTH_TOKEN:-} ]]; then
        export RAY_AUTH_TOKEN_PATH=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
    fi
    set -m # for a process group of its own
    python -m rlcore.compat.ray_start "$ray_home" \
        --block --disable-usage-stats ${RANKS_PER_NODE:+"--num-cpus=$RANKS_PER_NODE"} \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "$@" </dev/null >/dev/null &
    node=$!
    set +m
}

head_answers() {
    # shellcheck disable=SC2016 # the inner shell expands them
    timeout 10 bash -c ': <"/dev/tcp/$0/$1"' "$host" "$port" 2>/dev/null
}

wait_for_head() {
    until head_answers; do
        [[ -z ${node:-} ]] || kill -0 "$node" 2>/dev/null || exit 1 # Ray has said why
        if ((SECONDS > wait_seconds)); then
            echo "error: no Ray head at $HEAD after $wait_seconds seconds; check HEAD, or raise WAIT_SECONDS" >&2
            exit 1
        fi
        sleep 1
    done
}

if [[ $NODE_RANK == 0 ]]; then
    if head_answers; then
        echo "error: $HEAD is in use; choose another port" >&2
        exit 1
    fi
    python -m ray.scripts.scripts get-auth-token --generate >/dev/null
    start_ray --head --node-ip-address="$host" --port="$port" --include-dashboard=false
    wait_for_head
    python -m rlcore train "$@" "ray.address=$host:$port" "ray.min_nodes=$NODES" "ray.wait_seconds=$wait_seconds" &
    trainer=$!
    wait "$trainer"
else
    wait_for_head
    # Ray would take the address of the route to a public DNS server, which may be on another network than the head.
    towards='import sys; from rlcore.cluster.network import own_address_towards as own; print(own(sys.argv[1]))'
    own_address=$(python -c "$towards" "$host")
    start_ray --address="$host:$port" --node-ip-address="$own_address"
    leave_at=''
    trap 'leave_at=${leave_at:-$((SECONDS + wait_seconds))}' TERM # node 0 may be saving, with this node's ranks
    while head_answers || { sleep 2 || true; head_answers; }; do
        kill -0 "$node" 2>/dev/null || exit 1
        ((SECONDS < ${leave_at:-SECONDS + 1})) || exit 143
        sleep 2 || true
    done
fi
