#!/bin/bash
# Runs ruff and mypy, from conda-forge, on every Python file of the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$(scripts/fetch.sh python-lint)/env/bin
python=$(scripts/fetch.sh safetensors)/env/bin/python
mapfile -t files < <(find . -path ./build -prune -o -name '.?*' -prune -o -name '*.py' -print)

"$tools/ruff" check --quiet --no-cache --isolated --target-version py310 "${files[@]}"
# Reading PyTorch's types would take mypy a minute, so this Python has none.
"$tools/mypy" --strict --no-error-summary --ignore-missing-imports --cache-dir build/mypy --python-executable "$python" "${files[@]}"
