#!/usr/bin/env bash
# Run the tests on the oldest release of each dependency that pyproject.toml allows.
set -euo pipefail
cd "$(dirname "$0")/.."
oldest=$(mktemp -d)
trap 'rm -rf "$oldest"' EXIT
grep -oE '"[a-z][a-z0-9.-]*>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' >"$oldest/pins.txt"
python3 -m venv "$oldest"
"$oldest/bin/pip" install --quiet --constraint "$oldest/pins.txt" \
  ".[train,quantise,gguf,served,tensorboard,wandb,dev]"
CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 "$oldest/bin/pytest" -q --numprocesses 2 --dist loadfile "$@"
