#!/usr/bin/env bash
# Usage, inside tests/cli/two_hosts.sh: slow_link.sh RATE COMMAND...
# Limits the link between the hosts, runs the command, and prints the bytes that the first one sent.
set -euo pipefail

limit=(root tbf rate "$1" burst 256k latency 100ms)
shift
tc qdisc add dev first "${limit[@]}"
nsenter --net --target "$SECOND_HOST" tc qdisc add dev second "${limit[@]}"
printf '%s\n' 10.77.0.1 10.77.0.2 >hosts
unset OMPI_MCA_mpi_yield_when_idle # Each of the two ranks has a core.
"$@"
awk '$1 == "first:" { print "bytes=" $10 }' /proc/net/dev
