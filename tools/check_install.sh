#!/usr/bin/env bash
# Installs an sdist, a wheel and a git URL outside the checkout, each built in isolation from
# torch, and runs the demo from each. Run `make build` first: torch is borrowed from .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
borrowed=$("$root/.venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export PIP_DISABLE_PIP_VERSION_CHECK=1

cd "$work"
"$root/.venv/bin/python" -m venv environment
pip="$work/environment/bin/pip"
"$pip" install --quiet build
git clone --quiet "$root" checkout
TORCH_CUDA_ARCH_LIST="Pascal;9.0+PTX" environment/bin/python -m build --outdir dist checkout > build.log || { cat build.log; exit 1; }

for source in dist/*.whl dist/*.tar.gz "git+file://$work/checkout"; do
  rm -rf site
  # The wheel has CUDA if there is an nvcc. The other two show that the build works without.
  NUMGUARD_CUDA=0 "$pip" install --quiet --no-deps --no-cache-dir --target site "$source"
  export PYTHONPATH="$work/site:$borrowed"
  environment/bin/python -c "import numguard as n; assert n.build_info()['native'] and n.__file__.startswith('$work')"
  site/bin/numguard demo > demo.log
  grep -q 'the weights are finite' demo.log
  unset PYTHONPATH
  echo "installs and runs the demo: ${source##*/}"
done
