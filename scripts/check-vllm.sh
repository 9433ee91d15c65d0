#!/usr/bin/env bash
# Trains SmolLM2-135M-Instruct against real vLLM servers, and checks every step's mismatch.
# Usage: check-vllm.sh PYTHON_WITH_ROLLGRAD PYTHON_WITH_VLLM [CASE...]
set -euo pipefail
exec "$1" "$(dirname "$0")/check_vllm.py" "${@:2}"
