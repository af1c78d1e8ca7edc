#!/usr/bin/env bash
# Sets up the compilers that need no GPU: hipRTC, an old clang and PoCL from conda-forge, and a new LLVM from apt.
#
#   ci/toolchains.sh [FOLDER]   # .toolchains/ in the repository by default
#   . FOLDER/env.sh
#
# What is already there is kept, so a second run is quick.
set -euo pipefail

LLVM=22
ROCM=6.3.3
OLDEST_CLANG=17.0.6  # ROCm 6.0 and 6.1 have that major version

fail() {
  echo "toolchains.sh: $1" >&2
  exit "${2:-1}"
}

usage="usage: ci/toolchains.sh [FOLDER]"
case "${1:-}" in
  -h | --help) echo "$usage" && exit 0 ;;
  -*) fail "$usage" 2 ;;
esac
[ $# -le 1 ] || fail "$usage" 2

command -v micromamba >/dev/null ||
  fail "micromamba is not on PATH. Install it, as mamba's documentation describes, and run this again."

folder=${1:-$(dirname "${BASH_SOURCE[0]}")/../.toolchains}
mkdir -p "$folder"
folder=$(CDPATH='' cd "$folder" && pwd)

# conda_environment NAME PACKAGE...
conda_environment() {
  local prefix=$folder/$1 stamp=$folder/$1/.packages
  shift
  [ "$(cat "$stamp" 2>/dev/null)" != "$*" ] || return 0
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" >"$stamp"
}

install_llvm() {
  local tool absent=0 as_root=()
  for tool in clang ld.lld llvm-objdump llvm-mca; do
    command -v "$tool-$LLVM" >/dev/null || absent=1
  done
  [ "$absent" = 1 ] || return 0
  local packages=("clang-$LLVM" "lld-$LLVM" "llvm-$LLVM")
  command -v apt-get >/dev/null || fail "there is no apt-get here: install ${packages[*]} yourself."
  if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || fail "installing ${packages[*]} needs root or sudo."
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" ||
    fail "apt could not install ${packages[*]}: add a source that has them, such as LLVM's own."
}

conda_environment rocm "hip-runtime-amd=$ROCM" "rocm-comgr=$ROCM" rocm-device-libs
conda_environment oldest-clang "clang=$OLDEST_CLANG" "lld=$OLDEST_CLANG"
conda_environment pocl pocl-cpu
install_llvm

# No LD_LIBRARY_PATH: it would give every other program conda's libraries. PoCL's tools go last on PATH likewise.
{
  printf 'export ROCM_PATH=%q\n' "$folder/rocm"
  printf 'export PORTAKERN_OLDEST_CLANG=%q\n' "$folder/oldest-clang/bin/clang"
  printf 'export OCL_ICD_VENDORS=%q\n' "$folder/pocl/etc/OpenCL/vendors"
  printf 'export PATH="$PATH":%q\n' "$folder/pocl/bin"
} >"$folder/env.sh"
printf 'The toolchains are ready. Use them with: . %q\n' "$folder/env.sh"
