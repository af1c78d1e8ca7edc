#!/bin/sh
# Runs the matrix and the benchmarks on this machine's GPU, and rewrites the manual's tables and plots from them.
#
#   ci/evidence.sh FOLDER [REPORT]...
#
# The reports stay in FOLDER. Further ones, of `portakern matrix --save` on other machines, join the table of targets.
# It uses the Python that is active, which needs portakern with its GPU's extra, and `transformers`, `fla` and `plot`.
set -eu
[ $# -ge 1 ] || { echo "usage: ci/evidence.sh FOLDER [REPORT]..." >&2; exit 2; }
root=$(dirname "$0")/.. out=$1
shift
mkdir -p "$out"

python -m portakern matrix --save "$out/matrix.json"
python -m portakern matrix --merge "$out/matrix.json" "$@" --page "$root/docs/targets.md"
python -m portakern bench --save "$out/bench.json"
python -m portakern bench --sweep 100 --save "$out/sweep.json"
python "$root/ci/first_calls.py" > "$out/first_calls.md"
python "$root/ci/delta_rule_errors.py" > "$out/delta_rule_errors.md"
python "$root/ci/figures.py" "$out/bench.json" --sweep "$out/sweep.json" \
  --printed "$out/first_calls.md" "$out/delta_rule_errors.md"
