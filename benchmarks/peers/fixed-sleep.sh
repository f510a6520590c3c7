# shellcheck shell=bash disable=SC2154
# The order of CoreWeave's SUNK tutorial: the head, 5 s, an srun for each worker, 5 s, the driver, `ray stop`.
ip=$(srun -N1 -n1 -w "${nodes[0]}" hostname --ip-address)
export RAY_ADDRESS=$ip:6379
srun -N1 -n1 -w "${nodes[0]}" ray start --head --node-ip-address="$ip" --include-dashboard=false "${size[@]}" --block &
sleep 5
for node in "${nodes[@]:1}"; do
  srun -N1 -n1 -w "$node" ray start --address "$RAY_ADDRESS" "${size[@]}" --block &
done
sleep 5
srun --overlap -N1 -n1 -w "${nodes[0]}" python3 driver.py
srun --overlap ray stop
