#!/usr/bin/env bash
# Runs a command where Ray can reach nothing but itself: in a new network namespace that has only
# loopback, with the settings that stop Ray from reporting usage and probing for a cloud provider.
#
#     tests/cluster/isolated.sh python -m pytest -m ray
#
# Needs Linux, `unshare` and `ip`, and either root or unprivileged user namespaces.
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi

# Ray puts sockets under it, and their paths must be short.
home=$(mktemp -d /tmp/ray.XXXXXX)
trap 'rm -rf "$home"' EXIT
echo '{}' >"$home/ray_bootstrap_config.yaml"

namespace=(unshare --net)
((EUID == 0)) || namespace+=(--map-root-user)

env -u RAY_ADDRESS HOME="$home" RAY_TMPDIR="$home" PATH="$PATH:/usr/sbin:/sbin" \
    RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 \
    "${namespace[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
