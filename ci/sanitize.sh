#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer, on a machine with an NVIDIA GPU.
#
#   ci/sanitize.sh [memcheck | racecheck]...   # both by default
#
# It uses the Python that is active, which needs portakern with its `test` and `nvidia` extras.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "sanitize.sh: $1" >&2
  exit "${2:-1}"
}

[ $# -gt 0 ] || set -- memcheck racecheck
for tool in "$@"; do
  [[ $tool == memcheck || $tool == racecheck ]] || fail "usage: ci/sanitize.sh [memcheck | racecheck]..." 2
done
command -v compute-sanitizer > /dev/null || fail "compute-sanitizer is not on PATH: it comes with the CUDA toolkit."
python -c "import sys, torch; sys.exit(not torch.cuda.is_available())" || fail "PyTorch sees no GPU."

export PYTHONPATH=$PWD/tests/support${PYTHONPATH:+:$PYTHONPATH}
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

# The quick cases launch every kernel, and larger ones would take too long under racecheck.
groups=("test_hardware["{auto,mma,mma_tma,alias,no_async,amd_schedule}-quick)
groups+=("cuda and "{test_properties,wrong_indices,meta_results})
files=(tests/suite/test_suite.py tests/ops/test_{properties,wrong_indices,torch_ops}.py)
tests=(python -m pytest -p bare_trials -p no:cacheprovider -q "${files[@]}")

sanitized() {
  # torch's allocator would put many tensors in one allocation, inside which memcheck sees no fault.
  [ "$tool" != memcheck ] || export PYTORCH_NO_CUDA_MEMORY_CACHING=1
  # The drivers try some calls that may fail, such as one on a thread with no context yet. The kernels that are left
  # out are torch's, whose names are mangled. cuBLAS's must stay in, or they fault under racecheck.
  compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1 --kernel-name-exclude kns=_Z "$@" 2>&1 |
    sed --unbuffered "s/^/$tool, ${*: -1}: /"
}

# A process for each group, since pytest's own workers take a minute to start under the sanitizer.
failures=0
for tool in "$@"; do
  started=()
  for group in "${groups[@]}"; do
    sanitized "${tests[@]}" -k "$group" &
    started+=($!)
  done
  sanitized --target-processes all python -m portakern probe --verify &
  for process in "${started[@]}" $!; do
    wait "$process" || failures=$((failures + 1))
  done
done
[ "$failures" -eq 0 ] || fail "$failures runs failed."
echo "sanitize.sh: $* found nothing."
