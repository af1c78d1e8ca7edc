# Sourced by demo.sh and test.sh: install_into FOLDER EXTRAS makes a virtual environment with this checkout in it.
install_into() {
  [ -x "$1/bin/pip" ] || "${PYTHON:-python3}" -m venv "$1"
  echo "Installing portakern[$2] into $1" >&2
  "$1/bin/pip" install --quiet --disable-pip-version-check --constraint ci/constraints.txt ".[$2]" >&2
}
