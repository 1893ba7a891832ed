#!/usr/bin/env bash
# Builds the last commit beside the oldest torch, NumPy and Python that numguard supports, and runs
# one case of most tests there, on the CPU's best instruction set. Arguments go to pytest, in place
# of the usual ones. TORCH_VERSION picks another torch. It needs micromamba, since conda-forge has
# small CPU builds.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export NUMGUARD_CUDA=0 PIP_DISABLE_PIP_VERSION_CHECK=1 OMP_WAIT_POLICY=passive
unset PYTHONDONTWRITEBYTECODE

micromamba create --quiet --yes --prefix "$work/environment" --override-channels -c conda-forge \
  python=3.10 "pytorch=${TORCH_VERSION:-2.4}=cpu_generic*" "torchvision=*=cpu*" numpy=1.26 pip \
  < /dev/null
python="$work/environment/bin/python"
git clone --quiet "$root" "$work/checkout"
cd "$work/checkout"
# The newest releases of these leave that torch, or that NumPy, behind.
"$python" -m pip install --quiet --no-compile --editable ".[test]" \
  "torch==${TORCH_VERSION:-2.4}.*" "numpy<2" "transformers<5" "opencv-python-headless<4.12"
"$python" -m numguard info
(($#)) || set -- tests --cases 1 --ignore tests/ops/test_compile.py --ignore tests/test_selection.py
"$python" -m pytest -q -n 2 --dist worksteal --without-emulator "$@"
