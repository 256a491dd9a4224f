#!/usr/bin/env bash
# Usage: new_project.sh FUNCTION ARCHIVE
#
# `cubist new`, from a package that was moved and is not on PATH.
# shellcheck source=tests/package/unpack.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/unpack.sh"

test_a_new_project_works_by_the_printed_commands() {
  unpack
  cd "$scratch" || exit
  local project="1st kernel's-home" commands
  expect 0 "Started a project" "$package/bin/cubist" new "$project/"
  commands=$(sed -n 's/^  //p' <<<"$output")
  expect 0 "100% tests passed" bash -e -c "$commands"
  [[ $output == *"the sums are right"*"kernels.cppm: 1 clean" ]] || fail "they printed: $output"
  cd "$project" || exit
  clangd_accepts test.cpp
  clangd_accepts kernels.cppm
  grep -qx /build/ .gitignore || fail "git would not ignore the build"

  # The template's own tests can fail.
  sed -i /s.sync_block/d kernels.cppm
  expect 0 "" "$package/bin/cubist-env" cmake --build --preset default
  expect 8 "0% tests passed" "$package/bin/cubist-env" ctest --preset default
  [[ $output == *"data race"*"data race"* ]] || fail "they printed: $output"

  expect 2 "is not empty" "$package/bin/cubist" new .
  ! grep -q s.sync_block kernels.cppm || fail "it overwrote the kernel"
  expect 2 "is a file" "$package/bin/cubist" new test.cpp
  mkdir empty
  cd empty || exit
  PATH=$package/bin:$PATH expect 0 $'\n  cubist-env cmake --preset' cubist new .
  [[ -f test.cpp && $output != *"  cd "* ]] || fail "it did not start one here: $output"
}

"$1"
