#!/bin/sh
# A one-node Slurm whose every file is in the directory $1. Run it as root with
#     unshare --net --pid --fork --kill-child --mount-proc sh one_node_slurm.sh DIRECTORY
# It then has a network of its own with nothing but loopback, and ending unshare ends its daemons and jobs.
set -eu
directory=$1
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # glibc resolves nothing for Slurm while 127.0.0.1 is the only address

export SLURM_CONF="$directory/slurm.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$directory/munge.socket,cred_expire=5
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
ReturnToService=2
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=1
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF
mkdir "$directory/state" "$directory/spool"
(umask 077; head -c 128 /dev/urandom > "$directory/munge.key")
munged --force --key-file="$directory/munge.key" --socket="$directory/munge.socket" --pid-file="$directory/munge.pid" \
    --log-file="$directory/munge.log" --seed-file="$directory/munge.seed"
slurmctld -D &
slurmd -D &
wait
