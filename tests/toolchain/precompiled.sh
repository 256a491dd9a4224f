#!/usr/bin/env bash
# toolchain/cmake/CubistPrecompiled.cmake, in a project whose path has spaces.
# shellcheck source=tests/toolchain/harness.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/harness.sh"

build=$2
need cmake ninja clang++
[[ $(clang++ -dumpversion) == 22.* ]] || { echo "skipped: clang++ is not Clang 22" && exit 77; }

cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.28...4.4)
project(answer LANGUAGES CXX)
include(toolchain/cmake/CubistTargets.cmake)
include(toolchain/cmake/CubistPrecompiled.cmake)
cubist_add_program(answer SOURCES answer.cpp)
END
printf '%s\n' '#include <vector>' 'int main() { return std::vector{system_answer}[0]; }' >answer.cpp

# system_header ANSWER: stands in for a header of the C library, which the standard headers include.
system_header() {
  mkdir -p system
  printf '%s\n' '#include_next <errno.h>' '#ifndef SYSTEM_ANSWER' '#define SYSTEM_ANSWER' \
    "constexpr int system_answer = $1;" '#endif' >system/errno.h
}

configure() {
  expect 0 "" cmake -S . -B build -G Ninja -DCUBIST_WARNINGS_AS_ERRORS=OFF \
    "-DCMAKE_CXX_FLAGS=-isystem \"$checkout/system\""
}

test_the_module_follows_its_headers_and_is_otherwise_kept() {
  system_header 7
  CXX=clang++ configure
  expect 0 "" cmake --build build
  expect 7 "" build/bin/answer
  configure
  expect 0 "" cmake --build build
  [[ $output != *Building* ]] || fail "it compiled again: $output"

  system_header 42
  expect 0 "" cmake --build build
  expect 42 "" build/bin/answer

  rm -r build/precompiled
  expect 0 "" cmake --build build
  expect 42 "" build/bin/answer
}

test_clangd_reads_the_checkout() {
  need clangd
  local file
  for file in samples/01_vector_add.cpp dsl/tile/copy.cppm tests/errors/staging.cpp; do
    expect 0 "All checks completed, 0 errors" clangd "--check=$source_dir/$file" --check-lines=1 \
      "--compile-commands-dir=$build"
  done
}

test_a_compiler_with_arguments_goes_without() {
  CXX="$(command -v env) clang++" configure
  expect 0 "CUBIST_PRECOMPILE_HEADERS:BOOL=OFF" cmake -N -L build
}

"$1"
