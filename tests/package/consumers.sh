#!/usr/bin/env bash
# Usage: consumers.sh FUNCTION [ARCHIVE FAKE_DRIVER_FOLDER]
#
# Projects outside the checkout that use Cubist as its docs say. Their paths have spaces.
# shellcheck source=tests/package/unpack.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/unpack.sh"

fake_driver=${3-} project="$scratch/a project" build="$scratch/a build"

# copy_project NAME [FILE OF THE CHECKOUT...]
copy_project() {
  cp -R "$source_dir/tests/package/consumers/$1" "$project"
  shift
  cp "${@/#/$source_dir/}" "$project"
}

run_programs() {
  expect 0 "0 of 35904 elements are wrong" "$build/app"
  [[ $output == *square_gemm* ]] || fail "the kernel was not shipped: $output"
  expect 0 "" "$build/host"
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
  # Those two lead the paths in the compiled interfaces to the package's own files.
  if grep -rIlF -e "$source_dir/" -e "$toolchain" --exclude={sources,compiler}.json "$package"; then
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
  local cmake=("$package/bin/cubist-env" cmake)
  expect 0 "" "${cmake[@]}" -S "$project" -B "$build" -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  clangd_accepts "$project/unbuilt.cpp" "--compile-commands-dir=$build"
  expect 0 "" "${cmake[@]}" --build "$build"
  [[ -z $(find "$build" -name 'cubist*.pcm' -o -name '*.bmi') ]] || fail "it compiled Cubist's interfaces"
  run_programs
  clangd_accepts "$project/exports.cpp" "--compile-commands-dir=$build"

  # As on a machine with no toolchain, they must not need its C++ library.
  expect 0 libc.so ldd "$build/app" "$build/libsquares.so"
  [[ $output != *stdc++* ]] || fail "they load a C++ library: $output"

  expect 1 "at_expansion" "${cmake[@]}" --build "$build" --target unbuilt

  touch "$package/lib/cubist/libcubist_ir.a"
  expect 0 "Building CXX" "${cmake[@]}" --build "$build" --target squares
}

test_a_project_in_cxx_23_compiles_its_own_interfaces() {
  unpack
  copy_project modules samples/gemm_kernel.cppm samples/operation/quantise.cppm
  expect 0 "which has CXX_STANDARD=23" "$package/bin/cubist-env" cmake -S "$project" -B "$build" \
    -G Ninja -DCMAKE_CXX_STANDARD=23
  grep -qF "cubist__thread@synth" "$build/CMakeFiles/squares.dir/CXXDependInfo.json" ||
    fail "its files would not find the interfaces"
  grep -qF "modules/thread/thread.cppm" "$build/build.ninja" || fail "it builds no interface"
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
  expect 0 "" "${configure[@]}" -B "$build" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  clangd_accepts "$project/rows/rows.cpp" "--compile-commands-dir=$build"
  rebuild "Built target app" warning "Compiling the interface"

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

  cat "$source_dir/tests/package/consumers/modules/unbuilt.cpp" >"$project/sums.cpp"
  expect 2 "at_expansion" cmake --build "$build"
}

# It takes minutes, so it is no CTest test.
check_interfaces_from_source() {
  unpack
  copy_project modules samples/gemm_kernel.cppm samples/operation/quantise.cppm
  "$package/bin/cubist-env" cmake -S "$project" -B "$build" -G Ninja -DCMAKE_CXX_STANDARD=23
  "$package/bin/cubist-env" cmake --build "$build"
  run_programs
  echo "A project in C++23 compiled the package's interfaces, and ran a GEMM and a command"
}

# It builds Cubist again, so it is no CTest test. Git gives it the last commit, not the files.
check_fetch_content() {
  local commit
  commit=$(git -C "$source_dir" rev-parse HEAD) || fail "$source_dir is no git repository"
  copy_project modules samples/gemm_kernel.cppm samples/operation/quantise.cppm
  cmake -S "$project" -B "$build" -G Ninja "-DREPOSITORY=file://$source_dir" "-DCOMMIT=$commit"
  cmake --build "$build"
  run_programs
  expect 1 "at_expansion" cmake --build "$build" --target unbuilt
  # The checkout's precompiled headers hide a forgotten #include, so every library is built here.
  cmake --build "$build" --target _deps/cubist-build/all
  echo "FetchContent built every library, and ran a GEMM and a command"
}

"$1"
