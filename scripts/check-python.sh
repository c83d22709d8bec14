#!/bin/bash
# Runs ruff and mypy, from conda-forge, on every Python file of the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$(scripts/fetch.sh python-lint)/env/bin
mapfile -t files < <(find . -path ./build -prune -o -path ./python/peerlane -prune -o -name '.?*' -prune -o -name '*.py' -print)

"$tools/ruff" check --quiet --no-cache --isolated --target-version py310 python/peerlane "${files[@]}"

# check_types ITEM ARGUMENT...: against the libraries of that item of fetch.sh.
check_types() {
	local env
	env=$(scripts/fetch.sh "$1")/env
	"$tools/mypy" --strict --no-error-summary --ignore-missing-imports --cache-dir "build/mypy/$1" --python-executable "$env/bin/python" "${@:2}"
}
check_types python python/peerlane
# The rest goes without the types of PyTorch, Transformers and pytest, which are slow to read and have many gaps.
MYPYPATH=python check_types safetensors --follow-imports=silent --allow-untyped-decorators --allow-subclassing-any "${files[@]}"
