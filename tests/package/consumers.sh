#!/usr/bin/env bash
# Usage: consumers.sh FUNCTION [ARCHIVE FAKE_DRIVER_FOLDER]
#
# Projects outside the checkout that use Cubist as its docs say. Their paths have spaces.
toolchain=${CUBIST_ENV-} archive=${2-} fake_driver=${3-}
# shellcheck source=tests/toolchain/harness.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../toolchain/harness.sh"

package="$scratch/a package" project="$scratch/a project" build="$scratch/a build"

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

# copy_project NAME [FILE OF THE CHECKOUT...]
copy_project() {
  cp -R "$source_dir/tests/package/consumers/$1" "$project"
  shift
  cp "${@/#/$source_dir/}" "$project"
}

run_programs() {
  expect 0 "0 of 35904 elements are wrong" "$build/app"
  [[ $output == *square_gemm* ]] || fail "the kernel was not shipped: $output"
  expect 0 "all 5 elements (scales)" "$build/tool" run quantise --rows 5 --cols 64 --device sim
}

# rebuild WANTED [UNWANTED...]: what the next build must say, and must not.
rebuild() {
  expect 0 "$1" cmake --build "$build"
  local text
  for text in "${@:2}"; do
    [[ $output != *"$text"* ]] || fail "the build says '$text': $output"
  done
}

test_the_archive_stands_alone() {
  unpack
  if grep -rIlF -e "$source_dir/" -e "$toolchain" "$package"; then
    fail "those files name a path of the build"
  fi
  expect 0 "" ldd "$package/bin/cubist"
  [[ $output != *"$toolchain"* ]] || fail "the command loads the toolchain's libraries: $output"
  expect 0 "" "$package/bin/cubist" run matmul --device sim --m 32 --n 32 --k 32 --dtype bf16
  expect 0 wgmma "$package/bin/cubist-env" cubist emit matmul --m 128 --n 128 --k 128 --dtype bf16 \
    --as ptx
  [[ -s $package/share/cubist/python/cubist_torch.py ]] || fail "cubist_torch.py is missing"
}

test_find_package_builds_and_runs_a_gemm_and_a_command() {
  unpack
  copy_project modules samples/gemm_kernel.cppm samples/operation/quantise.cppm
  expect 0 "" "$package/bin/cubist-env" cmake -S "$project" -B "$build" -G Ninja
  expect 0 "" "$package/bin/cubist-env" cmake --build "$build"
  run_programs
}

test_gcc_12_and_cmake_3_25_build_kernels_and_rebuild_only_what_changed() {
  unpack
  need cmake make gcc-12 g++-12
  [[ $(cmake --version) == "cmake version 3.25."* ]] || skip "/usr/bin/cmake is not 3.25"
  copy_project kernels tests/package/sums.cpp
  local options=(-DCMAKE_C_COMPILER=gcc-12 -DCMAKE_CXX_COMPILER=g++-12
    "-DCMAKE_PREFIX_PATH=$package")
  local configure=(cmake -S "$project" "${options[@]}")
  expect 1 "Importing Cubist's modules takes Clang" cmake "${options[@]}" -B "$scratch/modules" \
    -S "$source_dir/tests/package/consumers/modules"
  expect 0 "" "${configure[@]}" -B "$build"
  rebuild "Built target app" warning

  expect 0 "64 columns: status 0" env "LD_LIBRARY_PATH=$fake_driver" "$build/app"
  [[ $output == *"65 columns: status 1 none of the 2 specialisations fits"*"of 24 bytes"* ]] ||
    fail "the program printed: $output"
  expect 0 libc.so ldd "$build/rows/librows.so"
  [[ $output != *stdc++* && $output != *cuda* ]] || fail "the library needs more than C: $output"

  rebuild "Built target app" Compiling Expanding Building Linking
  touch "$project/main.cpp"
  rebuild "Linking CXX executable app" Compiling Expanding
  echo "// A comment." >>"$project/sums.cpp"
  rebuild "kernels of sums" "kernels of rows" "Compiling the interface" "Building C" Linking\ C
  sed -i s/64/32/ "$project/rows/include/threads.hpp"
  rebuild "Linking C shared library" "kernels of sums" "Compiling the interface"
  expect 0 "" "${configure[@]}" -B "$build" -DROW_SHAPES=8x64
  expect 2 "the shape '8x64' has '8x64' for an extent" cmake --build "$build"
  expect 0 "" "${configure[@]}" -B "$build" -DROW_SHAPES=
  expect 2 "without SHAPES, a source must define" cmake --build "$build"
  expect 0 "" "${configure[@]}" -B "$build" -DROW_SHAPES=8,64
  rebuild "kernels of rows" "kernels of sums" Compiling\ rows
  expect 0 "64 columns: status 1 extent 0 of x is 5" env "LD_LIBRARY_PATH=$fake_driver" "$build/app"
}

# It builds Cubist again, so it is no CTest test. Git gives it the last commit, not the files.
check_fetch_content() {
  local commit
  commit=$(git -C "$source_dir" rev-parse HEAD) || fail "$source_dir is no git repository"
  copy_project modules samples/gemm_kernel.cppm samples/operation/quantise.cppm
  cmake -S "$project" -B "$build" -G Ninja "-DREPOSITORY=file://$source_dir" "-DCOMMIT=$commit"
  cmake --build "$build"
  run_programs
  # The checkout's precompiled headers hide a forgotten #include, so every library is built here.
  cmake --build "$build" --target _deps/cubist-build/all
  echo "FetchContent built every library, and ran a GEMM and a command"
}

"$1"
