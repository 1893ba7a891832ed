#!/usr/bin/env bash
# Usage: tools/build_wheel.sh FOLDER
# Makes an sdist there, and from it a wheel, as an installer would: in isolation, with no torch.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work"
"$work/bin/pip" install --quiet --disable-pip-version-check build
"$work/bin/python" -m build --outdir "$1" "$root" > "$work/log" 2>&1 || { cat "$work/log"; exit 1; }
