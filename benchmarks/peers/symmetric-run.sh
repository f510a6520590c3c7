# shellcheck shell=bash disable=SC2154
# Ray's own launcher.
RAY_ADDRESS=$(hostname --ip-address):6379
export RAY_ADDRESS
srun ray symmetric-run --address "$RAY_ADDRESS" --min-nodes "${#nodes[@]}" "${size[@]}" -- python3 driver.py
