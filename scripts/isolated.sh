#!/bin/sh
# Runs a command in a network namespace that has only loopback. Ray probes cloud metadata
# addresses and may report usage whatever its settings, so its tests never run outside one.
set -eu
if [ "${1:-}" != --inside ]; then
    [ "$(id -u)" = 0 ] && exec unshare --net "$0" --inside "$@"
    exec unshare --map-current-user --keep-caps --net "$0" --inside "$@"
fi
shift
PATH="$PATH:/usr/sbin:/sbin" ip link set lo up
scratch=$(mktemp -d /tmp/nk.XXXX)
trap 'rm -rf "$scratch"' EXIT
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
(umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > "$scratch/token")
XDG_CACHE_HOME="${XDG_CACHE_HOME:-$HOME/.cache}" HOME="$scratch" RAY_TMPDIR="$scratch" \
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH="$scratch/token" \
    "$@"
