#!/bin/bash
# Install the pinned torch without CUDA's several GB, wherever such a build can be had: install-torch.sh PIP
set -euo pipefail
pin=$(grep -oE 'torch==[0-9.]+' "$(dirname "$0")/../pyproject.toml")
install=("$1" install --quiet --no-deps)
# First from pip's own sources, then from PyTorch's. Some platforms have only one build, with no suffix.
"${install[@]}" "$pin+cpu" 2>/dev/null ||
  "${install[@]}" --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu "$pin" ||
  echo "No CPU build of $pin was found; pip will take the default one." >&2
