#!/usr/bin/env bash
# Usage: installs.sh FUNCTION BUILD
#
# Installs Cubist with pip outside the checkout, and uses it as the manual says. pip downloads NumPy
# and NVRTC.
toolchain=${CUBIST_ENV-} build=$2
# shellcheck source=tests/toolchain/harness.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../toolchain/harness.sh"

here=$source_dir/tests/wheel venv="$scratch/a venv"
[[ -n $toolchain ]] || { echo "skipped: run it through toolchain/do" && exit 77; }
cd "$scratch"

# A user's shell, with an empty home. Nothing of the toolchain is on its paths.
variables=(HOME="$scratch/home" PATH=/usr/bin:/bin)
as_user() {
  env -i "${variables[@]}" "$@"
}

# uses_pips_nvrtc TEXT COMMAND...: it does so, with an empty cache, though CUDA 12 is on its paths.
uses_pips_nvrtc() {
  local old="$scratch/cuda 12" library
  mkdir -p "$old/lib64"
  touch "$old"/lib64/libnvrtc{.so,.so.12,-builtins.so.12.9}
  rm -rf loaded.* "$scratch/home/.cache/cubist/cubins"
  expect 0 "$1" as_user CUDA_HOME="$old" LD_LIBRARY_PATH="$old/lib64" LD_DEBUG=libs \
    LD_DEBUG_OUTPUT="$scratch/loaded" "${@:2}"
  for library in libnvrtc.so.13 libnvrtc-builtins.so.13; do
    grep -qF "calling init: $nvidia/cu13/lib/$library" loaded.* ||
      fail "'${*:2}' did not load pip's $library: $(grep -h 'calling init:.*nvrtc' loaded.*)"
  done
}

check_the_files() {
  local file dynamic notice
  while IFS= read -r -d '' file; do
    dynamic=$("$toolchain/bin/llvm-readelf" --dynamic --version-info --sections "$file")
    [[ $dynamic != *.symtab* ]] || fail "$file is not stripped"
    [[ $dynamic != *[:[]/* ]] || fail "$file names a path outside: $(grep / <<<"$dynamic")"
    [[ ! $dynamic =~ GLIBC_2\.(29|[3-9][0-9]) ]] || fail "$file needs ${BASH_REMATCH[0]}"
    # Only the toolchain's Clang loads the plugin.
    [[ $file == *clang_plugin.so || $dynamic != *'[libstdc++'* ]] || fail "$file needs libstdc++"
  done < <(find "$packages/cubist" -type f \( -name '*.so' -o -name cubist \) -print0)

  for notice in "$source_dir"/NOTICES.md "$source_dir"/toolchain/notices/*; do
    cmp "$notice" "$packages/cubist/_package/share/doc/cubist/${notice#"$source_dir"/}"
  done
  ls "$packages"/{cubist/py.typed,cubist/*.pyi,cubist_torch.py} >/dev/null
}

use_without_the_toolchain() {
  local version emit=(emit softmax --rows 8 --cols 64 --as ptx)
  version=$("$venv/bin/python" -c 'import importlib.metadata as m; print(m.version("cubist"))')
  expect 0 "$version" as_user "$venv/bin/cubist" --version
  expect 0 "$version" as_user "$venv/bin/python" -m cubist --version
  expect 0 _cubist_launcher as_user PYTHONPROFILEIMPORTTIME=1 "$venv/bin/cubist" --version
  [[ $output != *_native* ]] || fail "the command imports the extension"

  expect 0 "the matmul is right" as_user "$venv/bin/python" "$here/library.py"
  # The fake driver needs a newer C++ library than the one that NumPy may load.
  uses_pips_nvrtc "" CUBIST_CUDA_DRIVER="$build/tests/runtime/libcubist_fake_driver.so" \
    LD_PRELOAD="$toolchain/lib/libstdc++.so.6" "$venv/bin/python" "$here/on_fake_gpu.py"
  # As when a venv inherits PyTorch's NVRTC from the system's packages.
  mkdir inherited
  mv "$nvidia" inherited
  nvidia=$scratch/inherited/nvidia
  echo "$scratch/inherited" >"$packages/inherited.pth"
  uses_pips_nvrtc .entry "$venv/bin/cubist" "${emit[@]}"
  expect 2 "cannot load NVRTC from CUBIST_NVRTC_DIR: $scratch/libnvrtc.so.13" \
    as_user CUBIST_NVRTC_DIR="$scratch" CUBIST_CACHE_DIR="$scratch/empty" "$venv/bin/cubist" "${emit[@]}"
  [[ ! -e $scratch/home/.cache/cubist/toolchain ]] || fail "it asked for the toolchain"
}

use_with_the_toolchain() {
  local home=$scratch/home/.cache/cubist/toolchain
  mkdir -p "$home"
  ln -s "$toolchain" "$home/$(sha256sum <"$source_dir/toolchain/environment.yml" | cut -c1-12)"
  [[ -e $toolchain/.complete ]] || variables+=(CUBIST_ENV="$toolchain")
  cp "$here"/{scale.cpp,loaded.py} .
  expect 0 "the loaded kernel is right" as_user "$venv/bin/python" loaded.py
  uses_pips_nvrtc .entry "$venv/bin/cubist" run scale.cpp

  mkdir project
  printf '%s\n' 'cmake_minimum_required(VERSION 3.28)' 'project(finds CXX)' \
    'find_package(cubist REQUIRED COMPONENTS modules)' >project/CMakeLists.txt
  expect 0 "" as_user "$venv/bin/cubist-env" cmake -S project -B project/build -G Ninja
  grep -qF "cubist_DIR:PATH=$packages/cubist/_package/" project/build/CMakeCache.txt ||
    fail "CMake found another Cubist"
}

use_the_installation() {
  packages=$(echo "$venv"/lib/python3*/site-packages)
  nvidia=$packages/nvidia
  grep -q '^Tag: .*-manylinux_2_28_x86_64$' "$packages"/cubist-*.dist-info/WHEEL ||
    fail "the wheel has another platform's tag"
  mkdir home
  check_the_files
  use_without_the_toolchain
  use_with_the_toolchain
}

# The libraries are this build's. check_git_url covers compiling them under pip.
test_this_build_packed_by_pip_works_in_a_fresh_venv_without_and_with_the_toolchain() {
  "$source_dir/toolchain/wheel/pack" "$build" dist
  python -m venv --without-pip "$venv"
  python -m pip --python "$venv/bin/python" install --no-compile dist/*.whl
  use_the_installation
}

test_the_source_distribution_holds_every_tracked_file() {
  [[ -e $source_dir/.git ]] || { echo "skipped: this is no git repository" && exit 77; }
  (cd "$source_dir" &&
    python -c 'import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])' "$scratch")
  tar -tf cubist-*.tar.gz | cut -d/ -f2- | sort >packed
  git -C "$source_dir" -c core.quotePath=false ls-files | sort >tracked
  [[ -z $(comm -23 tracked packed) ]] || fail "it lacks $(comm -23 tracked packed)"
  ! grep '^build/' packed || fail "it holds the build"
}

test_pip_builds_with_the_versions_that_the_toolchain_pins() {
  local pins pin
  pins=$(grep '^requires = ' "$source_dir/pyproject.toml" | grep -oE '[a-z-]+==[0-9.]+')
  for pin in $pins; do
    grep -qxF "  - ${pin/==/=}" "$source_dir/toolchain/environment.yml" || fail "it has no $pin"
  done
}

# It builds Cubist again, so it is no CTest test. Git gives it the last commit, not the files. The
# Python is the first python3 on PATH that is not the toolchain's.
check_git_url() {
  PATH=${PATH//"$toolchain/bin:"/}
  unset CC CXX LDFLAGS CMAKE_PREFIX_PATH
  python3 -m venv "$venv"
  CUBIST_ENV=$toolchain "$venv/bin/python" -m pip install --verbose "git+file://$source_dir"
  use_the_installation
  echo "pip built and installed the last commit, and it works"
}

"$1"
