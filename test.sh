#!/bin/sh
# Installs portakern into .venv-test and runs the tests against that installed copy.
# --all adds the tests that are marked slow. Other arguments go to pytest.
set -eu
cd "$(dirname "$0")"

marks="not slow"
for argument; do
  shift
  if [ "$argument" = --all ]; then marks=""; else set -- "$@" "$argument"; fi
done

. ci/environment.sh
install_into .venv-test test,nvidia,amd,opencl
[ -z "$marks" ] || echo "Leaving out the slow tests, which --all adds" >&2
exec .venv-test/bin/pytest --numprocesses auto --maxprocesses 6 --dist worksteal --quiet -m "$marks" "$@"
