#!/usr/bin/env bash
# Runs a command on the first of two hosts, 10.77.0.1 and 10.77.0.2. They are network namespaces
# without names, so they vanish with their processes. This script also stands in for ssh.
set -euo pipefail

case $1 in
  --ssh)
    shift
    while [[ $1 == -* ]]; do shift; done
    shift # The host.
    if ! ip -oneline link show first up | grep -q .; then
      echo "ssh: Network is unreachable" >&2
      exit 255
    fi
    cd /
    exec nsenter --net --uts --target "$SECOND_HOST" env -i PATH=/usr/bin:/bin "HOME=$HOME" sh -c "$*"
    ;;
  --inside) shift ;;
  *) exec unshare --net --uts bash "$0" --inside "$@" ;;
esac

hostname first
unshare --net --uts sh -c 'hostname second && exec sleep 600' &
export SECOND_HOST=$!
trap 'kill "$SECOND_HOST"' EXIT
on_second() { nsenter --net --uts --target "$SECOND_HOST" "$@"; }
until [[ $(on_second hostname) == second ]]; do sleep 0.01; done

ip link add first type veth peer name second netns "$SECOND_HOST"
printf '%s\n' 'address add 10.77.0.1/24 dev first' 'link set first up' 'link set lo up' | ip -batch -
printf '%s\n' 'address add 10.77.0.2/24 dev second' 'link set second up' 'link set lo up' |
  on_second ip -batch -

printf '#!/bin/bash\nexec bash %q --ssh "$@"\n' "$0" >agent
chmod +x agent
export OMPI_MCA_plm_rsh_agent=$PWD/agent PRTE_MCA_plm_ssh_agent=$PWD/agent
export OMPI_MCA_mpi_yield_when_idle=1 # MPI cannot know that the hosts share their cores.
"$@"
