#!/usr/bin/env bash
# Installs the servers that the tests start (S3 and a Kubernetes API server) into .services/.
set -euo pipefail

packages=(seaweedfs=4.18 etcd=3.4.16 kubernetes-server=1.34.3 kubernetes-client=1.34.3)
prefix="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.services"
record="$prefix/installed.txt"

if [[ -f $record && $(<"$record") == "${packages[*]}" ]]; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "error: the test services come from conda-forge, and micromamba is not on PATH." >&2
    echo "Install micromamba and try again. Without them, the S3 and Kubernetes tests are skipped." >&2
    exit 2
fi

rm -rf "$prefix" # an interrupted installation, or other versions
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}"
echo "${packages[*]}" >"$record"
