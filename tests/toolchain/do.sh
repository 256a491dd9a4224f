#!/usr/bin/env bash
# toolchain/do, with a fake installer that installs a fake CMake. PATH holds no real installer,
# and the download's address is always a local file.
# shellcheck source=tests/toolchain/harness.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/harness.sh"

tools=$scratch/tools
mkdir "$tools"
for tool in bash cat chmod cp curl cut dirname flock grep mkdir mv nproc realpath rm sed setsid \
  sha256sum sleep touch; do
  if found=$(command -v "$tool"); then ln -s "$found" "$tools"; fi
done
script "$tools/uname" <<<'echo Linux x86_64'
script "$tools/getconf" <<<'echo glibc 2.28'
export PATH=$tools HOME="$scratch/a home" XDG_CACHE_HOME="$scratch/a cache" scratch
export CUBIST_MICROMAMBA_URL=file://$scratch/installer

# Each fake logs its call, then pauses for as long as a file named hold-<its name> exists.
script "$scratch/fake" <<'END'
echo "${0##*/} $* [cache ${CUBIST_CACHE_DIR-}]" >>"$scratch/calls"
while [[ -e $scratch/hold-${0##*/} ]]; do sleep 0.02; done
[[ ! -e $scratch/fail-${0##*/} ]] || exit 1
if [[ $* == *--preset* ]]; then touch "$4/build.ninja"; fi
END
script "$scratch/installer" <<'END'
[[ $1 == env && $2 == create && $3 == --prefix && ! -e $4 && $5 == --file && -f $6 ]] || exit 1
mkdir -p "$4/bin"
source "$scratch/fake"
for program in cmake ctest clang++; do cp "$scratch/fake" "$4/bin/$program"; done
END

install() {
  cp "$scratch/installer" "$tools/$1"
}

called() {
  grep -qE -- "$1" "$scratch/calls"
}

# calls COUNT PATTERN
calls() {
  [[ $(grep -cE -- "$2" "$scratch/calls") == "$1" ]] || fail "not $1 of '$2': $(<"$scratch/calls")"
}

# interrupt PROGRAM PATTERN: kills a `do build`, with its children, while PROGRAM runs.
interrupt() {
  touch "$scratch/hold-$1"
  setsid toolchain/do build &
  eventually called "$2"
  kill -KILL -- "-$!"
  wait || true
  rm "$scratch/hold-$1"
}

# overlap PROGRAM PATTERN: starts a second `do build` while the first is inside PROGRAM.
overlap() {
  touch "$scratch/hold-$1"
  toolchain/do build &
  local first=$!
  eventually called "$2"
  toolchain/do build 2>"$scratch/second" &
  eventually grep -q "waiting for another run" "$scratch/second"
  calls 1 "$2"
  rm "$scratch/hold-$1"
  wait "$first"
  wait "$!"
}

test_creates_the_environment_once_for_each_specification() {
  install micromamba
  expect 0 "$XDG_CACHE_HOME/cubist/toolchain/" toolchain/do build
  expect 0 "" toolchain/do build
  calls 1 ^micromamba
  calls 1 --preset
  echo "  - zlib" >>toolchain/environment.yml
  expect 0 "to download" toolchain/do build
  calls 2 ^micromamba
  calls 2 --fresh
}

test_prefers_micromamba_then_mamba_then_conda() {
  for installer in conda mamba micromamba; do
    install "$installer"
    CUBIST_TOOLCHAIN_DIR=$scratch/$installer expect 0 "" toolchain/do build
    calls 1 "^$installer env create --prefix $scratch/$installer/"
  done
}

test_runs_a_downloaded_micromamba_only_if_its_checksum_matches() {
  need curl
  expect 2 "so it was not run" toolchain/do build
  [[ ! -e $scratch/calls ]] || fail "it ran"
  CUBIST_MICROMAMBA_URL=file://$scratch/missing expect 2 "could not download" toolchain/do build

  checksum=$(sha256sum <"$scratch/installer" | cut -c1-64)
  sed -i "s/^micromamba_sha256=.*/micromamba_sha256=$checksum/" toolchain/environment.sh
  expect 0 "downloading file://" toolchain/do build
  calls 1 "^micromamba-.* env create"
  calls 1 --build
}

test_says_what_to_install_when_it_cannot_download() {
  rm -f "$tools/curl"
  expect 2 "none of micromamba, mamba, conda, curl and wget" toolchain/do test
}

test_recovers_from_a_failed_and_a_killed_install() {
  install micromamba
  interrupt micromamba ^micromamba
  touch "$scratch/fail-micromamba"
  expect 2 "The next run will try again" toolchain/do build
  rm "$scratch/fail-micromamba"
  expect 0 "" toolchain/do build
  calls 3 ^micromamba
  calls 1 --build
}

test_configures_afresh_after_a_killed_configuration() {
  install micromamba
  interrupt cmake --preset
  expect 0 "" toolchain/do build
  calls 2 --fresh
}

test_two_runs_at_once_install_once() {
  install micromamba
  overlap micromamba ^micromamba
  calls 1 ^micromamba
  calls 2 --build
}

test_two_runs_at_once_take_turns_in_the_build_folder() {
  install micromamba
  overlap cmake ^cmake
  calls 1 --preset
  calls 2 --build
}

test_exec_keeps_arguments_folder_and_status() {
  install micromamba
  cd "$scratch" || exit
  # shellcheck disable=SC2016 # The inner shell expands these.
  expect 7 "$scratch|a \$b|clang++" "$checkout/toolchain/do" exec \
    bash -c 'echo "$PWD|$1|$CXX"; exit 7' - 'a $b'
}

test_demo_builds_only_the_demo_and_runs_it() {
  install micromamba
  script build/bin/cubist-demo <<<'echo "demo with $*"'
  expect 0 "demo with --device sim" toolchain/do demo --device sim
  calls 1 "--build"
  calls 1 "--build .* --target cubist-demo \["
}

test_test_keeps_its_cache_in_the_build_folder_and_reports_failure() {
  install micromamba
  CUBIST_WARNINGS_AS_ERRORS=ON CUBIST_PRECOMPILE_HEADERS=OFF expect 0 "" toolchain/do test -L graph
  calls 1 "-DCUBIST_WARNINGS_AS_ERRORS=ON -DCUBIST_PRECOMPILE_HEADERS=OFF"
  calls 1 "^ctest .*--parallel .* -L graph \[cache $checkout/build/cache\]"
  touch "$scratch/fail-ctest"
  expect 1 "" toolchain/do test
  touch "$scratch/fail-cmake"
  expect 1 "" toolchain/do test
  calls 2 ^ctest
}

test_check_torch_creates_its_environment_once_and_runs_the_labelled_tests() {
  install micromamba
  expect 0 "creating PyTorch's environment" toolchain/do check torch
  expect 0 "" toolchain/do check torch
  calls 1 "^micromamba .*/toolchain/torch.yml"
  calls 2 "^ctest .* -L torch "
}

test_uses_a_given_environment_as_it_is() {
  script "$scratch/mine/bin/clang++" <<<'echo my compiler'
  CUBIST_ENV=$scratch/mine expect 0 "my compiler" toolchain/do exec clang++
  CUBIST_ENV=$scratch/other expect 2 "has no bin/clang++" toolchain/do build
  [[ ! -e $XDG_CACHE_HOME ]] || fail "it made an environment too"
}

test_refuses_bad_commands_and_platforms_before_installing() {
  install micromamba
  expect 2 "Usage:" toolchain/do
  expect 2 "no command 'tests'" toolchain/do tests
  expect 2 "exec needs a command" toolchain/do exec
  CUBIST_TOOLCHAIN_DIR=$scratch/a:b expect 2 "cannot hold the ':'" toolchain/do build
  CUBIST_TOOLCHAIN_DIR=$scratch/fake/below expect 2 "cannot create" toolchain/do build
  script "$tools/getconf" <<<'echo glibc 2.17'
  expect 2 "this system has glibc 2.17" toolchain/do build
  script "$tools/getconf" <<<'exit 1'
  expect 2 "this system has another C library" toolchain/do build
  script "$tools/uname" <<<'echo Darwin arm64'
  expect 2 "this is Darwin arm64" toolchain/do build
  [[ ! -e $scratch/calls ]] || fail "it installed"
}

"$1"
