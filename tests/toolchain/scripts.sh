#!/usr/bin/env bash
# toolchain/lint, bundle and gpu-tests.
# shellcheck source=tests/toolchain/harness.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/harness.sh"

built=$2

# Builds build/bin/answer, which imports a module and includes a header.
build_project() {
  need cmake ninja clang++
  cp "$source_dir"/.{clang-format,clang-tidy,gitignore} .
  cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.28...4.4)
project(answer LANGUAGES CXX)
include(toolchain/cmake/CubistTargets.cmake)
cubist_add_module(numbers INTERFACES numbers.cppm)
cubist_add_program(answer SOURCES answer.cpp IMPORTS cubist::numbers)
END
  printf '%s\n' 'export module numbers;' 'export using Number = int;' >numbers.cppm
  echo 'using Offset = int;' >offset.hpp
  printf '%s\n' '#include "offset.hpp"' 'import numbers;' 'int main() {' \
    '  const Number number = 0;' '  const Offset offset = 0;' '  try {' \
    '    throw number == offset ? 42 : 1;' '  } catch (int status) {' '    return status;' '  }' \
    '}' >answer.cpp
  CXX=clang++ cmake -S . -B build -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -DCUBIST_WARNINGS_AS_ERRORS=OFF
  cmake --build build
}

test_lint_remembers_a_file_only_until_something_that_it_reads_changes() {
  need git clang-tidy clang-format
  build_project
  script "$scratch/spy/clang-tidy" <<END
[[ \$1 != --quiet ]] || echo run >>"$scratch/runs"
exec "$(command -v clang-tidy)" "\$@"
END
  PATH=$scratch/spy:$PATH
  expect 0 "1 source files" toolchain/lint answer.cpp
  git init --quiet
  expect 0 "1 source files" toolchain/lint answer.cpp
  [[ $(<"$scratch/runs") == run ]] || fail "an unchanged file was checked again"

  for change in 'offset.hpp s/int/int*/' 'numbers.cppm s/int/int*/' '.clang-tidy s/lower_case/CamelCase/'; do
    sed -i.before "${change#* }" "${change%% *}"
    cmake --build build --target cubist_numbers
    expect 1 "warnings-as-errors" toolchain/lint answer.cpp
    cp "${change%% *}.before" "${change%% *}"
    cmake --build build --target cubist_numbers
    expect 0 "clean" toolchain/lint answer.cpp
  done

  echo 'using  Wide = long;' >>offset.hpp
  expect 1 "clang-formatted" toolchain/lint offset.hpp
  expect 0 "clean" toolchain/lint --fix offset.hpp
  expect 0 "clean" toolchain/lint offset.hpp
  expect 2 "there is no file absent.cpp" toolchain/lint absent.cpp
  CUBIST_BUILD_DIR=$scratch expect 2 "holds no build" toolchain/lint
}

test_the_tidy_plugin_hides_no_finding() {
  need clang-tidy clang-format "$built/lint/libcubist_tidy_plugin.so"
  build_project
  mkdir build/lint
  cp "$built/lint/libcubist_tidy_plugin.so" build/lint
  echo 'inline int InHeader = 0;' >>offset.hpp
  cat >>numbers.cppm <<'END'
export namespace numbers {
template <class T>
double half(T whole) {
  return whole / 2;
}
double InModule = half(3);
}  // namespace numbers
END
  cmake --build build
  expect 1 "'InHeader'" toolchain/lint answer.cpp
  expect 1 "'InModule'" toolchain/lint numbers.cppm
  [[ $output == *bugprone-integer-division* ]] || fail "an instantiation went unchecked: $output"
}

test_a_moved_bundle_runs_on_its_own_libraries() {
  need strip ldd
  build_project
  expect 2 "has not been built" toolchain/bundle question
  cp toolchain/package/cubist-env build/bin
  expect 0 "1 programs" toolchain/bundle
  expect 0 "1 programs" toolchain/bundle answer
  mv build/bundle "$scratch/moved"
  rm -rf build
  unset LD_LIBRARY_PATH
  expect 42 "" "$scratch/moved/bin/answer"
  expect 0 "$scratch/moved/bin/../lib/libstdc++" ldd "$scratch/moved/bin/answer"
}

test_gpu_tests_reports_failures_time_outs_and_skips() {
  local bin=build/bundle/bin
  expect 2 "no test programs" toolchain/gpu-tests
  script $bin/test-good <<'END'
echo "All tests passed on $CUBIST_TEST_DEVICE with $2"
END
  script $bin/test-skips <<<'echo "test cases: 2 | 2 skipped"; exit 4'
  script $bin/test-hangs <<<'exec sleep 600'
  script $bin/test-bad <<'END'
printf '%s\n' ------------- 'sums are right' ------------- 'a.cpp:3: FAILED:' '  1 == 2'
exit 42
END
  expect 0 "passed on cuda with [gpu]" toolchain/gpu-tests test-good test-skips -- '[gpu]'
  expect 1 "0 of 1 programs passed" toolchain/gpu-tests test-skips
  expect 1 $'sums are right\na.cpp:3: FAILED:\n  1 == 2' toolchain/gpu-tests test-bad test-good
  expect 1 "TIMED OUT" toolchain/gpu-tests --jobs 1 --timeout 1 test-hangs
  expect 0 "1 == 2" cat build/gpu-logs/test-bad.log
  script $bin/lesson-good <<<'exit $#'
  script $bin/lesson-simulated <<<'echo "device: simulator"'
  expect 0 "1 of 2 programs passed" toolchain/gpu-tests lesson-good lesson-simulated
}

"$1"
