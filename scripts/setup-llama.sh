#!/usr/bin/env bash
# Puts a real engine in .cache/: llama.cpp from conda-forge, and SmolLM2-135M-Instruct as GGUF.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -x .cache/llama/bin/llama-server ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "llama.cpp is installed with micromamba, which is not on PATH." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$PWD/.cache/llama" --override-channels --channel conda-forge \
        'llama.cpp=9222=cpu*'
fi
if [[ ! -f .cache/smol.gguf ]]; then
    scripts/setup-python.sh
    .cache/venv/bin/python scripts/fetch_model.py .cache/smol .cache/smol.gguf
fi
