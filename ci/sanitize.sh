#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer, on a machine with an NVIDIA GPU. NOT YET RUN: it was written without one.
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

# The suite's larger cases would take too long under racecheck.
quick_cases='
import sys
from portakern import suite
outcomes = {case.id: suite.run(case, "cuda") for case in suite.CASES if case.scale == suite.Scale.QUICK}
sys.exit("\n".join(f"{name}: {done.message}" for name, done in outcomes.items() if done.status != "passed") or 0)'

failures=0
sanitized() {
  echo "== $tool, lowering ${PORTAKERN_LOWERING:-auto}: $1" >&2
  shift
  # The drivers try some calls that may fail, such as one on a thread with no context yet.
  compute-sanitizer --tool "$tool" --report-api-errors no --target-processes all --error-exitcode 1 "$@" ||
    failures=$((failures + 1))
}

for tool in "$@"; do
  for lowering in auto mma alias; do
    PORTAKERN_LOWERING=$lowering sanitized "the suite" python -c "$quick_cases"
  done
  sanitized "the probe" python -m portakern probe --verify
  sanitized "random cases and wrong indices" pytest -q -k cuda tests/test_properties.py tests/test_wrong_indices.py
  sanitized "each op with no guards to hide a stray read" pytest -q -k "cuda and meta_results" tests/test_torch_ops.py
done
[ "$failures" -eq 0 ] || fail "$failures runs failed."
