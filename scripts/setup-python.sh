#!/usr/bin/env bash
# Makes .cache/venv, with the linters, the SDKs and what converts the test model.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! cmp -s scripts/requirements.txt .cache/venv/requirements.txt; then
    python3 -m venv --clear .cache/venv
    .cache/venv/bin/pip install --quiet --no-compile --requirement scripts/requirements.txt
    cp scripts/requirements.txt .cache/venv/
fi
