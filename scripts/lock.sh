#!/usr/bin/env bash
# Writes requirements.lock from pyproject.toml. Needs uv. `--upgrade` moves to newer versions.
set -euo pipefail
cd "$(dirname "$0")/.."

pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
cp requirements.lock "$pins" 2>/dev/null || true
groups=$(python3 -c 'import tomllib
print(*(f"--group={g}" for g in tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]))')
# shellcheck disable=SC2086
uv pip compile pyproject.toml --extra examples --extra native --extra onnx $groups --universal \
    --python-version 3.11 --no-header --no-annotate --quiet --output-file "$pins" "$@"
{
    echo "# Every package that the tests and linters use. To write it again: scripts/lock.sh"
    # Only PyTorch's CUDA build needs these, and that build pins them itself.
    grep -Ev '^(#|nvidia-|cuda-|triton=)' "$pins"
} > requirements.lock
