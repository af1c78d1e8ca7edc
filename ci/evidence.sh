#!/bin/sh
# Runs the matrix and the benchmarks on this machine's GPU, and rewrites the manual's tables and plots from them.
#
#   ci/evidence.sh FOLDER [REPORT]...
#
# The reports stay in FOLDER, and a run that was cut short goes on from those that are there. With no REPORT, the matrix
# also compiles for and emulates every other target. Otherwise those rows come from the given reports, which
# `portakern matrix --save` wrote on other machines.
#
# It uses the Python that is active, which needs portakern with its GPU's extra, `transformers`, `gguf`, `fla` and `plot`.
set -eu
[ $# -ge 1 ] || { echo "usage: ci/evidence.sh FOLDER [REPORT]..." >&2; exit 2; }
root=$(dirname "$0")/.. out=$1
shift
mkdir -p "$out"

gpu=$(python -c "import torch; print(torch.cuda.get_device_name())")
code=$(cd "$root" && find portakern kernels backends -type f ! -name '*.pyc' | LC_ALL=C sort | xargs cat | cksum)
[ -e "$out/origin" ] || echo "$gpu, $code" > "$out/origin"
if [ "$(cat "$out/origin")" != "$gpu, $code" ]; then
  echo "evidence.sh: $out has reports of other code or another GPU: name a new folder." >&2
  exit 2
fi

# step FILE COMMAND...: the command writes FILE.part, which gets its name only once it is whole and has passed.
failed=
step() {
  file=$1 start=$(date +%s)
  shift
  [ ! -e "$out/$file" ] || return 0
  if "$@" "$out/$file.part"; then mv "$out/$file.part" "$out/$file"; else failed="$failed $file"; fi
  echo "evidence.sh: $file took $(($(date +%s) - start)) s." >&2
}
saved() {
  name=$1
  shift
  step "$name.json" python -m portakern "$@" --save
}
print_into() { python "$root/ci/$1.py" > "$2"; }
printed() { step "$1.md" print_into "$1"; }
stop_if_failed() { [ -z "$failed" ] || { echo "evidence.sh: the manual is unchanged, since these failed:$failed" >&2; exit 1; }; }

saved matrix matrix ${1:+--target gpu}
stop_if_failed  # wrong kernels are not worth timing
for op in $(python -c "from portakern.ops import FAMILIES; print(*FAMILIES)"); do
  saved "bench-$op" bench --op "$op"
  # FLA and FA-4 would compile for most shapes, and FLA is the delta rule's only peer.
  [ "$op" = delta_rule ] || saved "sweep-$op" bench --op "$op" --sweep 100 --without FLA --without FA-4
done
saved bench-models bench --models
printed first_calls
printed first_generation
printed delta_rule_errors
stop_if_failed

python -m portakern matrix --merge "$out/matrix.json" "$@" --page "$root/docs/targets.md"
python "$root/ci/figures.py" "$out"/bench-*.json --sweep "$out"/sweep-*.json --printed "$out"/*.md
