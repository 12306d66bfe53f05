#!/usr/bin/env bash
# The CUDA tests and the library's benchmarks. They need torch, torchvision, safetensors, pandas and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "There is no CUDA device here.")'
python -m pytest tests/imm/training/test_cuda.py tests/imm/statistics/test_against_loop.py -k 'cuda or accelerator'
python -m benchmarks training transfer fisher calls --device cuda
