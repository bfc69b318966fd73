#!/usr/bin/env bash
# Puts a second real engine in .cache/: Ollama from conda-forge. It runs the model that setup-llama.sh makes.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -x .cache/ollama/bin/ollama ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "Ollama is installed with micromamba, which is not on PATH." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$PWD/.cache/ollama" --override-channels --channel conda-forge \
        'ollama=0.24.0=cpu*'
fi
