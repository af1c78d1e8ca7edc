#!/bin/sh
# Installs portakern into .venv-test and runs the tests against that installed copy. Arguments go to pytest.
set -eu
cd "$(dirname "$0")"
. ci/environment.sh
install_into .venv-test test,nvidia,amd,opencl
exec .venv-test/bin/pytest --numprocesses auto --maxprocesses 6 --dist worksteal --quiet "$@"
