#!/usr/bin/env bash
# Usage, inside tests/cli/two_hosts.sh: on_both_hosts.sh COMMAND...
# Runs a rank of a PyTorch job on each host.
set -euo pipefail

export MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1
RANK=1 GLOO_SOCKET_IFNAME=second nsenter --net --uts --target "$SECOND_HOST" "$@" &
RANK=0 GLOO_SOCKET_IFNAME=first "$@"
wait $!
