#!/bin/sh
# Installs a built wheel, and then this checkout's last commit by its git URL, and runs each away from the checkout.
# $1 is a virtual environment that has the dependencies.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$1" && pwd)/bin/python
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
cd "$away"

"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps "$checkout"
for source in "$away"/portakern-*.whl "git+$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$checkout")"; do
  rm -rf site
  "$python" -m pip install --quiet --disable-pip-version-check --no-deps --target site "$source"
  [ "$(ls site | grep -v dist-info | xargs)" = "bin portakern" ]  # kernels/ and backends/ are no top-level names
  export PYTHONPATH="$away/site"
  "$python" -c 'import sys, portakern.runtime.sources as s; sys.exit(not s.KERNELS.is_relative_to(sys.argv[1]))' "$(pwd -P)"
  site/bin/portakern demo
  site/bin/portakern matrix --target host --op softmax
done
