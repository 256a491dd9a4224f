#!/usr/bin/env bash
# Usage: one_file.sh FUNCTION ARCHIVE
#
# `cubist run FILE.cpp` and `cubist build`, from a package that was moved.
# shellcheck source=tests/package/unpack.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/unpack.sh"

cubist() {
  "$package/bin/cubist" "$@"
}

# Prints a program that sums VALUE over two threads, and gives the sum as its status.
summing_program() {
  cat <<'END'
#include <cstdio>
#include "value.h"
import cubist;
#include <cmath>
using namespace cubist;
void fill(Scope& s, Out<i32> y) {
  s.grid(1, 2);
  y(INDEX) = VALUE;
}
int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) std::printf("<%s>", argv[i]);
  const Device device = Device::simulator();
  const Tensor y = device.allocate(DType::i32, {2});
  compile(device, fill)(y);
  int total = 0;
  for (const i32 value : device.download<i32>(y)) total += value;
  return total;
}
END
}

start() {
  unpack
  mkdir "$scratch/my \$kernels"
  cd "$scratch/my \$kernels" || exit
  summing_program >sum.cpp
  printf '#define VALUE 3\n#define INDEX s.thread_index()\n' >value.h
}

test_a_file_runs_and_is_built_again_only_when_it_must_be() {
  start
  echo '#warning compiling' >>sum.cpp
  local runs=() run
  for run in 1 2 3; do
    (expect 6 "<$run><a b><--help>" cubist run sum.cpp -- "$run" "a b" --help) &
    runs+=($!)
  done
  for run in "${runs[@]}"; do
    wait "$run"
  done
  expect 6 "" cubist run sum.cpp
  [[ -z $output ]] || fail "it compiled again: $output"

  # The header keeps its size and its time.
  cp -p value.h before.h
  sed -i s/3/4/ value.h
  touch -r before.h value.h
  expect 8 compiling cubist run sum.cpp
  sed -i /VALUE/d value.h
  expect 10 "" cubist run -DVALUE=5 sum.cpp
  expect 12 "" cubist run sum.cpp -D VALUE=6

  # A new header hides the one that was read.
  mkdir later
  mv value.h later
  expect 12 "" cubist run sum.cpp -D VALUE=6 -I later
  echo "#error the nearer one" >value.h
  expect 2 "the nearer one" cubist run sum.cpp -D VALUE=6 -I later
  mv later/value.h .

  touch "$package/lib/cubist/interfaces/cubist.pcm"
  expect 12 compiling cubist run sum.cpp -D VALUE=6

  # Its own modules, in a file as Windows saves it, under a name that C++ must escape.
  mkdir parts
  printf 'export module numbers;\nexport import :one;\n' >numbers.cppm
  printf 'export module numbers:one;\nexport int one() { return 21; }\n' >parts/one.cppm
  printf '\xef\xbb\xbfimport numbers;\r\nint main() { return one(); }\r\n' >'a "b\c.cpp'
  expect 2 "'numbers:one'; if that is yours, give its folder with -I" cubist run 'a "b\c.cpp'
  expect 21 "" cubist run 'a "b\c.cpp' -I parts
  sed -i s/21/22/ parts/one.cppm
  expect 22 "" cubist run 'a "b\c.cpp' -I parts

  expect 0 sum cubist build sum.cpp -DVALUE=7 -o sum
  expect 2 "is not a program, so it is kept" cubist build sum.cpp -DVALUE=7 -o sum.cpp
  rm -r "$package" "$HOME"
  expect 14 "" ./sum
  expect 0 libc.so ldd sum
  [[ $output != *stdc++* && $output != *libcubist* ]] || fail "it does not stand alone: $output"
}

test_a_file_that_is_wrong_gets_its_line_and_status() {
  start
  expect 2 "cannot read missing.cpp: No such file" cubist run missing.cpp
  mkdir rmsnorm # which must not hide the operation of that spelling
  expect 0 "" cubist run rmsnorm --rows 2 --cols 8 --device sim
  expect 2 "arguments after --" cubist run sum.cpp extra
  expect 0 "1 clean" cubist check --seeds 1 --no-resources --only fill sum.cpp
  expect 2 "not a text file" cubist run "$package/bin/cubist"

  sed -i 's/s.thread_index()/0/; s/3/s.thread_index()/' value.h
  expect 1 "sum.cpp:8" cubist run sum.cpp
  [[ $output == *race* && $output != *terminate* ]] || fail "no plain race report: $output"

  # Notes lead into the package, and not to where it was built.
  sed -i 's/INDEX 0/INDEX 0.5/' value.h
  expect 2 "sum.cpp does not compile" cubist run sum.cpp
  [[ $output == *"sum.cpp:8:"* && $output == *"$package/share/cubist/modules/"* &&
    $output != *"$source_dir/"* ]] || fail "the diagnostic is: $output"

  expect 2 at_expansion cubist run "$source_dir/tests/package/consumers/modules/unbuilt.cpp"
  echo 'import cubist;' >empty.cpp
  expect 2 "has no main function" cubist run empty.cpp
  CUBIST_CACHE_DIR=$PWD/sum.cpp expect 2 "set CUBIST_CACHE_DIR" cubist run sum.cpp

  script other/bin/clang++ <<<'echo "clang version 22.0.1"'
  CUBIST_ENV=$PWD/other expect 2 "is clang version 22.0.1" cubist run sum.cpp
}

"$1"
