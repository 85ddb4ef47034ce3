#!/usr/bin/env bash
# Trains over a Slurm allocation. Before the time limit it saves and requeues itself, and then continues.
#
#   sbatch --nodes=4 cluster/slurm.sbatch run.yaml [key=value ...]
#
# Submit it with rayft's environment active. Every node must see that environment and `storage`.
#SBATCH --job-name=rayft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

driver='' out_of_time=''
trap 'out_of_time=1; [[ -z $driver ]] || kill -TERM "$driver"' USR1
trap '[[ -z $driver ]] && exit 143; kill -TERM "$driver"' TERM

# This script runs on the allocation's first node, which becomes Ray's head.
head=$SLURMD_NODENAME
head_address=$(scontrol show node "$head" | grep -oP 'NodeAddr=\K\S+')
head_ip=$(getent ahostsv4 "$head_address" | awk 'NR == 1 {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_ADDRESS=$head_ip:$port RAY_AUTH_MODE=token RAY_AUTH_TOKEN
export RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=110 PYTHONUNBUFFERED=1
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # the run has saved by the time Slurm ends the nodes

# Slurm ends these steps, and all that they started, when this script ends.
start_ray() {
    # shellcheck disable=SC2016 # each node counts its own CPUs
    srun --overlap --cpu-bind=none --no-kill "${where[@]}" \
        bash -c 'exec ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "$@" >/dev/null' ray "$@" &
}

wait_for_nodes() {
    local deadline=$((SECONDS + 300))
    local count='import ray; ray.init(logging_level="error"); print(sum(node["Alive"] for node in ray.nodes()))'
    until [[ $(timeout 60 python -c "$count" 2>/dev/null) == "$1" ]]; do
        if ((SECONDS > deadline)) || ! kill -0 $! 2>/dev/null; then
            echo "error: Ray did not come up on $1 nodes at $RAY_ADDRESS. See the lines above." >&2
            exit 2
        fi
        sleep 2
    done
}

where=(--nodes=1 --ntasks=1 --nodelist="$head")
start_ray --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false \
    --temp-dir="/tmp/ray-job-$SLURM_JOB_ID"
wait_for_nodes 1
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    where=(--nodes="$others" --ntasks="$others" --exclude="$head")
    start_ray --address="$RAY_ADDRESS"
    wait_for_nodes "$SLURM_JOB_NUM_NODES"
fi
if [[ $out_of_time ]]; then
    echo "error: the time limit leaves no time to train. Raise --time, or shorten --signal's notice." >&2
    exit 2
fi

if [[ ${SLURM_GPUS_ON_NODE:-0} != 0 && " $* " != *" parallel.device="* ]]; then
    set -- "$@" parallel.device=gpu # never the CPUs, should Ray not see the allocation's GPUs
fi
rayft train "$@" &
driver=$!
# A trapped signal ends `wait` early, while the driver is still saving.
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
wait "$driver" && status=0 || status=$?
driver=''

if [[ $out_of_time ]] && ((status == 143)); then
    echo "Saved before the time limit. Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
