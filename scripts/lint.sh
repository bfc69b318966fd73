#!/usr/bin/env bash
# Lints every tracked shell script and Python file.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup-python.sh

# The files that have this extension, or whose first line names this interpreter.
tracked() {
    {
        git ls-files "*.$1"
        git grep -nIE "^#!.*[/ ]$2\$" | awk -F: '$2 == 1 { print $1 }'
    } | sort -u
}

mapfile -t shell < <(tracked sh '(ba)?sh')
shellcheck --external-sources "${shell[@]}"

mapfile -t python < <(tracked py 'python3?')
# The wheel installs on older Pythons, but these files run on the one that requirements.txt needs.
.cache/venv/bin/ruff check --no-cache --target-version py311 "${python[@]}"
.cache/venv/bin/mypy --strict --scripts-are-modules --cache-dir .cache/mypy "${python[@]}"
