# shellcheck shell=bash
# Sourced by the tests of the scripts. Each `test_*` function is a CTest test, run in a copy of
# toolchain/ whose path has spaces.
set -euo pipefail

source_dir=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
checkout="$scratch/a checkout"
mkdir "$checkout"
cp -R "$source_dir/toolchain" "$checkout"
cd "$checkout" || exit
unset "${!CUBIST_@}" "${!GIT_@}"

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# need PROGRAM...: skips the test unless they are all on PATH.
need() {
  local program
  for program in "$@"; do
    command -v "$program" >/dev/null || { echo "skipped: $program is not on PATH" && exit 77; }
  done
}

# expect STATUS TEXT COMMAND...: the command exits with STATUS, and prints TEXT. Sets `output`.
expect() {
  local wanted=$1 text=$2 status=0
  shift 2
  output=$("$@" 2>&1) || status=$?
  ((status == wanted)) || fail "'$*' exited with $status, not $wanted: $output"
  [[ $output == *"$text"* ]] || fail "'$*' did not print '$text': $output"
}

# script PATH: writes standard input there as a bash script.
script() {
  mkdir -p "${1%/*}"
  rm -f "$1"
  { echo "#!$BASH" && cat; } >"$1"
  chmod +x "$1"
}

# eventually COMMAND...: waits until the command succeeds.
eventually() {
  local deadline=$((SECONDS + 60))
  until "$@" 2>/dev/null; do
    ((SECONDS < deadline)) || fail "'$*' never succeeded"
    sleep 0.02
  done
}
