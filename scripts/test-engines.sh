#!/usr/bin/env bash
# Runs the official SDKs through the debug build, against llama.cpp, Ollama and the simulator.
# Arguments go to pytest. A part whose tool is missing is skipped, unless HOPWISE_REQUIRE_TOOLS=1.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.cache/bin:$PATH"

# This also builds the binary, and unlike `cargo build` it reuses what `cargo test` compiled.
cargo test --locked --no-run --quiet
HOPWISE=$(realpath "${CARGO_TARGET_DIR:-target}/debug/hopwise")
export HOPWISE

scripts/setup-python.sh
if [[ ${HOPWISE_REQUIRE_TOOLS:-} == 1 ]] || command -v micromamba >/dev/null; then
    scripts/setup-llama.sh
    scripts/setup-ollama.sh
fi
if command -v npm >/dev/null; then
    npm ci --prefix tests/engines/node --ignore-scripts --no-audit --no-fund --loglevel error
fi

.cache/venv/bin/pytest -p no:cacheprovider --verbose -rs tests/engines "$@"
