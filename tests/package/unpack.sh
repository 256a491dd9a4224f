# shellcheck shell=bash
# Sourced by the tests of the package, whose arguments are FUNCTION [ARCHIVE FAKE_DRIVER_FOLDER].
toolchain=${CUBIST_ENV-} archive=${2-}
# shellcheck source=tests/toolchain/harness.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../toolchain/harness.sh"

package="$scratch/a package"

skip() {
  echo "skipped: $*"
  exit 77
}

# Unpacks the archive, in a home whose toolchain is not where the package was built with it.
unpack() {
  [[ -n $toolchain ]] || skip "it needs the pinned toolchain: run it through toolchain/do"
  mkdir "$package"
  tar -xf "$archive" -C "$package" --strip-components=1
  export HOME=$scratch/home PATH=/usr/bin:/bin
  unset XDG_CACHE_HOME CC CXX LDFLAGS CMAKE_PREFIX_PATH CMAKE_GENERATOR CUDA_HOME
  mkdir -p "$HOME/.cache/cubist/toolchain"
  local name
  name=$(sha256sum <toolchain/environment.yml | cut -c1-12)
  [[ -e $toolchain/.complete ]] || export CUBIST_ENV=$toolchain
  ln -s "$toolchain" "$HOME/.cache/cubist/toolchain/$name"
}

# clangd_accepts FILE [OPTION...]: it parses the file and its imports, and finds no error.
clangd_accepts() {
  expect 0 "All checks completed, 0 errors" "$toolchain/bin/clangd" "--check=$1" --check-lines=1 "${@:2}"
}
