#!/usr/bin/env bash
# Runs a command beside a one-node Slurm of its own, in namespaces that have no network but loopback
# and whose processes all end with it. Needs root.
set -euo pipefail
if [ "$1" != --inside ]; then
  for program in slurmctld slurmd munged ip; do
    command -v $program >/dev/null || { echo "Missing $program: apt-get install slurm-wlm iproute2, and be root." >&2; exit 1; }
  done
  exec unshare --net --uts --pid --fork --mount-proc --kill-child bash "$0" --inside "$@"
fi
shift

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # getaddrinfo finds no address while 127.0.0.1 is the only one

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
chmod 755 "$state"
export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MaxArraySize=2
NodeName=localhost CPUs=2
PartitionName=tiny Nodes=localhost Default=YES State=UP
CONF

mungekey --create --keyfile "$state/munge.key"
munged --foreground --key-file "$state/munge.key" --socket "$state/munge.socket" \
  --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" >"$state/munged.log" 2>&1 &
sleep 1
slurmctld -D >"$state/slurmctld.log" 2>&1 &
slurmd -D >"$state/slurmd.log" 2>&1 &

for _ in $(seq 60); do
  if [ "$(sinfo --noheader --format %T 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
tail "$state"/*.log >&2
exit 1
