#!/usr/bin/env bash
# Usage: tools/gpu_check.sh [--rehearse] [--built] FOLDER [PART...]
# Builds offline with the interpreter at hand ($PYTHON, or python3), then runs the parts that are
# named, or all, in under 8 minutes. The results go to FOLDER.
# Parts: build ops guard tracer nccl compile memcheck racecheck benchmarks
# --rehearse needs no GPU: the mock stands in, on two cases of each test, and the CPU for the
# benchmarks. NCCL, Inductor and the sanitizer are left out.
# --built uses the extension that is in place. In a copy without git, set $COMMIT for the benchmarks.
set -uo pipefail
usage() { sed -n '2,8s/^# //p' "$0" >&2; exit 2; }
checks=(ops guard tracer nccl compile memcheck racecheck)
rehearse=false built=false
while [[ ${1:-} == --* ]]; do
  case $1 in
    --rehearse) rehearse=true ;;
    --built) built=true ;;
    *) usage ;;
  esac
  shift
done
(($# >= 1)) || usage
parts=("${@:2}")
((${#parts[@]})) || parts=("${checks[@]}" benchmarks)
for part in "${parts[@]}"; do
  [[ " build ${checks[*]} benchmarks " == *" $part "* ]] || usage
done
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}  # nothing is installed, and tests start programs
: > "$out/summary.txt"

# The checks run side by side, and the benchmarks alone. With 5 s each to stop, that is 475 s.
build_seconds=120 check_seconds=150 benchmark_seconds=190

step() {  # name, seconds allowed, command
  local name=$1 limit=$2 began=$SECONDS
  shift 2
  $rehearse && limit=$((limit * 5))  # the limits assume a GPU machine's many cores
  # Interrupted, pytest still reports what has failed.
  timeout --signal=INT --kill-after=5 "$limit" "$@" > "$out/$name.log" 2>&1
  local status=$?
  echo "$name: exit $status after $((SECONDS - began)) s" | tee -a "$out/summary.txt"
  tail -n 8 "$out/$name.log"
  return $status
}

if $rehearse; then
  arch=9.0 card=rehearsal device=cpu mock=("$python" -m tests.mock_gpu) cases=(--cases 2)
else
  read -r arch card < <("$python" -c 'import torch
print("%d.%d" % torch.cuda.get_device_capability(), torch.cuda.get_device_name().lower().replace(" ", "-"))') ||
    { echo "torch sees no GPU. To try this script without one, pass --rehearse." >&2; exit 2; }
  device=cuda mock=() cases=()
fi
workers=()
"$python" -c 'import xdist' 2> /dev/null && workers=(-n 4 --dist worksteal)

check() {
  $rehearse && [[ $1 == nccl || $1 == compile ]] && return
  # An offline machine may lack the packages that some tests compare with.
  local command=(env OMP_NUM_THREADS=1 "${mock[@]}" "$python" -m pytest -q -rfEs -p no:cacheprovider
    --backend cuda --require-gpu --any-skip "${cases[@]}")
  case $1 in
    ops) command+=("${workers[@]}" tests/ops tests/test_benchmarks.py tests/test_docs.py --ignore tests/ops/test_compile.py) ;;
    guard) command+=("${workers[@]}" tests/training --ignore tests/training/test_one_rank.py) ;;
    tracer) command+=("${workers[@]}" tests/tracing tests/cli) ;;
    nccl) command+=(tests/training/test_one_rank.py) ;;
    compile) command+=(tests/ops/test_compile.py) ;;
    memcheck) command+=(tests/ops tests/training/test_fused_step.py -k "any_layout or whatever_its_neighbours or row_tiles or widened_first or stay_inside or tile_edge or really_run or (softmax and equal_torch and float16)") ;;
    racecheck) command+=(tests/ops tests/training/test_fused_step.py -k "any_layout or whatever_its_neighbours or (fill_a_tile and softmax) or really_run or spoil_a_cameras or never_overflow or (softmax and equal_torch and float32)") ;;
  esac
  if [[ $1 == *check ]] && ! $rehearse; then
    # Without torch's caching allocator each tensor is its own allocation, so an overrun shows.
    command=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1
      --kernel-name kns=numguard "${command[@]}")
  fi
  step "$1" $check_seconds "${command[@]}"
}

wanted() { [[ " ${parts[*]} " == *" $1 "* ]]; }

$built || NUMGUARD_CUDA=1 TORCH_CUDA_ARCH_LIST=$arch step build $build_seconds "$python" setup.py build_ext --inplace ||
  exit 1
"$python" -m numguard info | tee -a "$out/summary.txt"

for part in "${checks[@]}"; do
  wanted "$part" || continue
  if $rehearse; then check "$part"; else check "$part" & fi
done
wait

if wanted benchmarks; then
  step benchmarks $benchmark_seconds "$python" -m benchmarks --device "$device" --seconds 0.1 --no-compile \
    --suite training --suite tracing --suite finite --suite project --suite elementwise --suite rows --suite index \
    --suite geometry --suite precision --suite linalg \
    ${COMMIT:+--commit "$COMMIT"} --output "$out/cuda-$card.json"
fi
cat "$out/summary.txt"
! grep -q ": exit [1-9]" "$out/summary.txt"
