#!/usr/bin/env bash
# Runs `rollgrad train ARGUMENTS...` as two nodes, in two network namespaces that are joined only to each other.
# Needs root and iproute2, and the model already on disk. Usage: check-two-nodes.sh PYTHON ARGUMENTS...
set -euo pipefail
python=$1
shift
nodes=("rollgrad-$$-0" "rollgrad-$$-1")
trap 'for node in "${nodes[@]}"; do ip netns del "$node"; done' EXIT

for node in "${nodes[@]}"; do ip netns add "$node"; done
ip link add link0 netns "${nodes[0]}" type veth peer name link0 netns "${nodes[1]}"
for rank in 0 1; do
    ip -n "${nodes[rank]}" address add "192.0.2.$((rank + 1))/24" dev link0
    ip -n "${nodes[rank]}" link set link0 up
    ip -n "${nodes[rank]}" link set lo up
done

pids=()
for rank in 0 1; do
    ip netns exec "${nodes[rank]}" env GLOO_SOCKET_IFNAME=link0 HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 \
        "$python" -m torch.distributed.run --nnodes 2 --node-rank "$rank" --nproc-per-node 1 \
        --master-addr 192.0.2.1 --master-port 29500 -m rollgrad train "$@" &
    pids+=($!)
done
status=0
for pid in "${pids[@]}"; do wait "$pid" || status=1; done
exit "$status"
