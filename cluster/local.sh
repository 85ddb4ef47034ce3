#!/usr/bin/env bash
# A Ray cluster of several nodes on this machine, for trying `ray job submit` and elasticity.
# It listens on loopback only, and signals no process but its own.
set -euo pipefail

usage() {
    cat >&2 <<'TEXT'
usage: cluster/local.sh COMMAND
  start [NODES]   start a head and NODES worker nodes (default 2), each with one CPU
  env             print the variables that point ray and rayft at it: eval "$(cluster/local.sh env)"
  add             add a worker node
  drain           take the newest node away with notice, as a spot interruption does
  kill            take the newest node away without notice
  stop            end the cluster at once
RAYFT_LOCAL_DIR, RAYFT_LOCAL_PORT (6379) and RAYFT_LOCAL_DASHBOARD_PORT (8265) say where it lives.
TEXT
    exit 2
}

fail() {
    echo "error: $*" >&2
    exit 2
}

state=${RAYFT_LOCAL_DIR:-/tmp/rayft-local-$UID} # short, because Ray puts Unix sockets under it

# A node's file holds its process id and start time, so a reused id is never taken for the node.
pid_of() {
    local pid started
    [[ -f $state/$1.pid ]] && read -r pid started <"$state/$1.pid" || return 1
    [[ $(start_time "$pid") == "$started" && $(ps -o stat= -p "$pid") != Z* ]] && echo "$pid"
}

start_time() { LC_ALL=C TZ=UTC ps -o lstart= -p "$1" | xargs; }

node_count() { find "$state" -maxdepth 1 -name 'node-*.log' | wc -l; }

connect() {
    pid_of head >/dev/null || fail "no cluster is running in $state. Run: cluster/local.sh start"
    # shellcheck source=/dev/null
    source "$state/env"
}

launch() {
    local name=$1
    shift
    # Ray asks cloud metadata addresses who hosts it unless HOME holds ray_bootstrap_config.yaml.
    # So the nodes get a HOME of their own, and are told where the caches and credentials are.
    local cache=${XDG_CACHE_HOME:-$HOME/.cache}
    set -m # a process group per node
    env HOME="$state/home" XDG_CACHE_HOME="$cache" \
        AWS_CONFIG_FILE="${AWS_CONFIG_FILE:-$HOME/.aws/config}" \
        AWS_SHARED_CREDENTIALS_FILE="${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}" \
        AWS_EC2_METADATA_DISABLED=true RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1 \
        GLOO_SOCKET_IFNAME="$([[ $OSTYPE == darwin* ]] && echo lo0 || echo lo)" \
        RAY_JOB_STOP_WAIT_TIME_S=110 RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=100 \
        "$@" </dev/null >"$state/$name.log" 2>&1 &
    set +m
    echo "$! $(start_time $!)" >"$state/$name.pid"
    until grep -qs "Ray runtime started" "$state/$name.log"; do
        pid_of "$name" >/dev/null || fail "$name did not start:"$'\n'"$(tail -n 5 "$state/$name.log")"
        sleep 0.2
    done
    echo "$name is up" >&2
}

add_node() { launch "node-$(($(node_count) + 1))" python "$(dirname "${BASH_SOURCE[0]}")/local_node.py"; }

newest_node() {
    local number
    for ((number = $(node_count); number > 0; number--)); do
        pid_of "node-$number" && return
    done
    fail "there is no worker node left. Run: cluster/local.sh add"
}

# Ray's workers leave their node's process group, so they are found by descent.
family() {
    echo "$1"
    local child
    for child in $(pgrep -P "$1"); do family "$child"; done
}

kill_node() {
    # shellcheck disable=SC2046
    kill -KILL -- "-$1" $(family "$1") 2>/dev/null || true
}

start() {
    [[ $1 =~ ^(0|[1-9][0-9]*)$ ]] || usage
    command -v ray >/dev/null || fail "ray is not on PATH. Activate rayft's environment first."
    ! pid_of head >/dev/null || fail "a cluster is running in $state. Run: cluster/local.sh stop"
    stop
    (umask 077 && mkdir -p "$state/home" && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$state/token")
    rm -f "$state"/node-*.log "$state/head.log"
    echo '{}' >"$state/home/ray_bootstrap_config.yaml"
    local port=${RAYFT_LOCAL_PORT:-6379} dashboard=${RAYFT_LOCAL_DASHBOARD_PORT:-8265} added
    # Despite its name, the last variable keeps Ray on loopback on Linux too.
    printf 'export %q\n' "RAY_ADDRESS=127.0.0.1:$port" "RAY_API_SERVER_ADDRESS=http://127.0.0.1:$dashboard" \
        RAY_AUTH_MODE=token "RAY_AUTH_TOKEN_PATH=$state/token" RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 >"$state/env"
    # shellcheck source=/dev/null
    source "$state/env"
    trap stop EXIT
    launch head ray start --head --block --num-cpus=0 --num-gpus=0 --object-store-memory=200000000 \
        --temp-dir="$state/ray" --port="$port" --min-worker-port=0 --max-worker-port=0 \
        --dashboard-agent-listen-port=0 --dashboard-host=127.0.0.1 --dashboard-port="$dashboard"
    for ((added = 0; added < $1; added++)); do add_node; done
    trap - EXIT
    echo "To use it: eval \"\$($0 env)\"" >&2
}

stop() {
    local file pid
    for file in "$state"/*.pid; do
        if pid=$(pid_of "$(basename "$file" .pid)"); then kill_node "$pid"; fi
        rm -f "$file"
    done
}

[[ ! -e $state || -O $state ]] || fail "$state belongs to another user. Set RAYFT_LOCAL_DIR."
case ${1:-} in
start) start "${2:-2}" ;;
env) connect && cat "$state/env" ;;
add) connect; add_node ;;
drain) connect; pid=$(newest_node); kill -TERM "$pid" ;;
kill) connect; pid=$(newest_node); kill_node "$pid" ;;
stop) stop ;;
*) usage ;;
esac
