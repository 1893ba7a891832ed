#!/usr/bin/env bash
# Usage: tools/gpu_check.sh [--rehearse] FOLDER
# Builds offline with the interpreter at hand ($PYTHON, or python3), then runs the CUDA tests,
# compute-sanitizer and the benchmarks, in under 8 minutes. The results go to FOLDER.
# --rehearse needs no GPU: the emulator and the CPU stand in, and the sanitizer is left out.
set -uo pipefail
rehearse=false
[[ ${1:-} == --rehearse ]] && { rehearse=true; shift; }
[[ $# == 1 ]] || { sed -n '2,5s/^# //p' "$0" >&2; exit 2; }
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3}
failed=0
: > "$out/summary.txt"

step() {  # name, seconds allowed, command
  local name=$1 limit=$2 began=$SECONDS
  shift 2
  $rehearse && limit=$((limit * 4))  # the limits assume a GPU machine's many cores
  timeout --kill-after=5 "$limit" "$@" > "$out/$name.log" 2>&1
  local status=$?
  echo "$name: exit $status after $((SECONDS - began)) s" | tee -a "$out/summary.txt"
  tail -n 12 "$out/$name.log"
  ((status == 0)) || failed=1
  return $status
}

if $rehearse; then
  arch=9.0 card=rehearsal device=cpu tests=(--backend emulated)
  sanitize() { :; }
else
  read -r arch card < <("$python" -c 'import torch
print("%d.%d" % torch.cuda.get_device_capability(), torch.cuda.get_device_name().lower().replace(" ", "-"))') ||
    { echo "torch sees no GPU. To try this script without one, pass --rehearse." >&2; exit 2; }
  device=cuda tests=(--backend cuda --require-gpu)
  sanitize() { sanitizer=(compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name kns=numguard); }
fi
pytest=("$python" -m pytest -q -p no:cacheprovider "${tests[@]}")
workers=()
"$python" -c 'import xdist' 2> /dev/null && workers=(-n 4)
sanitizer=()

NUMGUARD_CUDA=1 TORCH_CUDA_ARCH_LIST=$arch step build 100 "$python" setup.py build_ext --inplace || exit 1
"$python" -m numguard info | tee -a "$out/summary.txt"
step tests 100 "${pytest[@]}" "${workers[@]}" tests

# Without torch's caching allocator each tensor is its own allocation, so an overrun shows.
sanitize memcheck
PYTORCH_NO_CUDA_MEMORY_CACHING=1 step memcheck 55 "${sanitizer[@]}" "${pytest[@]}" tests/ops -k "stay_inside or tile_edge"
sanitize racecheck
step racecheck 45 "${sanitizer[@]}" "${pytest[@]}" tests/ops -k "really_run or spoil_a_cameras or test_modes or never_overflow"

step benchmarks 145 "$python" -m benchmarks --device "$device" --seconds 0.2 --no-compile \
  --suite finite --suite project --suite index --suite elementwise --output "$out/cuda-$card.json"
cat "$out/summary.txt"
exit $failed
