#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer, on a machine with an NVIDIA GPU. It has not yet been run to its end.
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

# torch's allocator would put many tensors in one allocation, inside which memcheck sees no fault.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

# Larger cases would take too long under racecheck. The ops' own calls have no guards to hide a stray read.
files=(tests/test_suite.py tests/test_properties.py tests/test_wrong_indices.py tests/test_torch_ops.py)
chosen="(test_hardware and quick and not amd_schedule)"
chosen+=" or (cuda and (test_properties or wrong_indices or meta_results))"

failures=0
sanitized() {
  # The drivers try some calls that may fail, such as one on a thread with no context yet. torch's names are mangled.
  compute-sanitizer --tool "$tool" --report-api-errors no --kernel-name-exclude kns=_Z --target-processes all \
    --error-exitcode 1 "$@" || failures=$((failures + 1))
}

for tool in "$@"; do
  sanitized pytest --quiet --numprocesses auto --dist worksteal -k "$chosen" "${files[@]}"
  sanitized python -m portakern probe --verify
done
[ "$failures" -eq 0 ] || fail "$failures runs failed."
