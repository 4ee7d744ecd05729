#!/bin/sh
# Makes a network of hosts on this machine, and runs MPICH's mpiexec on it. Start it in namespaces of its own, as
# `launch.py` does, so that nothing outside can be reached. Each host has an address, a name and a folder to itself.
#
#   hosts.sh COUNT FOLDER MPIEXEC ARGUMENT...    On host k, FOLDER shows what is in FOLDER.k outside.
set -eu
PATH="$PATH:/usr/sbin"

if [ -n "${HOSTS_FOLDER-}" ]; then  # mpiexec calls it in place of rsh, with an address and a command.
    host=$((${1##*.} - 1))
    shift
    exec ip netns exec "host$host" unshare --uts --ipc sh -c \
        "hostname host$host && mount --bind \"\$HOSTS_FOLDER.$host\" \"\$HOSTS_FOLDER\" && exec $*"
fi

count=$1 mpiexec=$3 addresses=
export HOSTS_FOLDER="$2"
shift 3
mount -t tmpfs none /run
ip link set lo up
ip link add switch type bridge
ip address add 10.0.0.254/24 dev switch
ip link set switch up
for host in $(seq 0 $((count - 1))); do
    addresses="$addresses,10.0.0.$((host + 1))"
    ip netns add "host$host"
    ip link add "port$host" master switch up type veth peer name eth0 netns "host$host"
    ip -netns "host$host" address add "10.0.0.$((host + 1))/24" dev eth0
    ip -netns "host$host" link set eth0 up
    ip -netns "host$host" link set lo up
done
exec "$mpiexec" -launcher rsh -launcher-exec "$0" -iface switch -hosts "${addresses#,}" -n "$count" "$@"
