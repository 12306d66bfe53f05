#!/usr/bin/env bash
# The CUDA tests and the library's benchmarks. They need neither Prefect nor MLflow.
set -euo pipefail
cd "$(dirname "$0")/.."

python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "There is no CUDA device here.")'
python -m pytest tests/imm/devices tests/imm/statistics/test_against_loop.py -k 'devices and not pretend or accelerator'
python -m benchmarks training transfer fisher calls --device cuda
