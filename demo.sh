#!/bin/sh
# Installs portakern into .venv and runs its demo. Arguments go to `portakern demo`.
set -eu
cd "$(dirname "$0")"
. ci/environment.sh
install_into .venv nvidia
exec .venv/bin/portakern demo "$@"
