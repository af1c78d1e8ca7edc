#!/bin/sh
# Runs the matrix and the benchmarks on this machine's GPU, and rewrites the manual's tables and plots from them.
#
#   ci/evidence.sh FOLDER [REPORT]...
#
# The reports stay in FOLDER. With none given, the matrix also compiles for and emulates every other target. Otherwise
# those rows come from the given reports, which `portakern matrix --save` wrote on other machines.
# It uses the Python that is active, which needs portakern with its GPU's extra, `transformers`, `gguf`, `fla` and `plot`.
set -eu
[ $# -ge 1 ] || { echo "usage: ci/evidence.sh FOLDER [REPORT]..." >&2; exit 2; }
root=$(dirname "$0")/.. out=$1
shift
mkdir -p "$out"

python -m portakern matrix ${1:+--target gpu} --save "$out/matrix.json"
python -m portakern matrix --merge "$out/matrix.json" "$@" --page "$root/docs/targets.md"
python -m portakern bench --save "$out/bench.json"
# FLA and FA-4 would compile for most shapes, and FLA is the delta rule's only peer.
python -m portakern bench --sweep 100 --op attention --op softmax --op int8 --op inverse --without FLA --without FA-4 \
  --save "$out/sweep.json"
set --
for table in first_calls first_generation delta_rule_errors; do
  python "$root/ci/$table.py" > "$out/$table.md"
  set -- "$@" "$out/$table.md"
done
python "$root/ci/figures.py" "$out/bench.json" --sweep "$out/sweep.json" --printed "$@"
