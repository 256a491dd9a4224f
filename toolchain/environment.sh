# shellcheck shell=bash
# Creates and enters the environment of environment.yml. Sourced by toolchain/do.

micromamba_release=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0
micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

say() {
  echo "cubist: $*" >&2
}

die() {
  say "$@"
  exit 2
}

have() {
  command -v "$1" >/dev/null
}

sha256_of() {
  sha256sum <"$1" | cut -c1-64
}

# lock DESCRIPTOR WHAT: the kernel drops the lock when the last process that holds it ends, so a
# killed run leaves nothing stale, and an installer that outlives it still keeps others out.
lock() {
  flock --nonblock "$1" && return
  say "waiting for another run that is using $2"
  flock "$1"
}

check_platform() {
  local platform libc remedy="Use a container, or your own compiler (see docs/how-to/install.md)."
  platform=$(uname -sm)
  [[ $platform == "Linux x86_64" ]] ||
    die "the pinned toolchain is for Linux x86_64, and this is $platform. $remedy"
  libc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || libc="another C library"
  if [[ ! $libc =~ ^glibc\ 2\.([0-9]+) ]] || ((BASH_REMATCH[1] < 28)); then
    die "the pinned toolchain needs glibc 2.28 or later, and this system has $libc. $remedy"
  fi
  have flock || die "flock, from util-linux, is not on PATH"
}

download_micromamba() {
  local program=$1 url=${CUBIST_MICROMAMBA_URL:-$micromamba_release/micromamba-linux-64} fetch found
  if have curl; then
    fetch=(curl --fail --location --silent --show-error --retry 3 --output)
  elif have wget; then
    fetch=(wget --no-verbose --output-document)
  else
    die "none of micromamba, mamba, conda, curl and wget is on PATH: install one"
  fi
  say "downloading $url"
  "${fetch[@]}" "$program.part" "$url" || die "could not download $url"
  found=$(sha256_of "$program.part")
  if [[ $found != "$micromamba_sha256" ]]; then
    rm -f "$program.part"
    die "$url has the checksum $found, not $micromamba_sha256, so it was not run"
  fi
  chmod +x "$program.part"
  mv "$program.part" "$program"
}

# run_installer HOME ARGUMENT...
run_installer() {
  local home=$1 installer
  shift
  for installer in micromamba mamba conda; do
    if have "$installer"; then
      "$installer" "$@"
      return
    fi
  done
  installer=$home/micromamba-${micromamba_sha256:0:12}
  [[ -x $installer ]] || download_micromamba "$installer"
  MAMBA_ROOT_PREFIX=$home/mamba "$installer" "$@"
}

# environment_folder SPECIFICATION: prints where that environment belongs.
environment_folder() {
  local home=${CUBIST_TOOLCHAIN_DIR:-${XDG_CACHE_HOME:-${HOME:?}/.cache}/cubist/toolchain}
  realpath -ms -- "$home/$(sha256_of "$1" | cut -c1-12)"
}

# create_environment SPECIFICATION FOLDER WHAT SIZE
# An environment cannot be moved once made, so it is made in place and marked when whole.
create_environment() {
  local specification=$1 prefix=$2 home=${2%/*} what=$3 size=$4
  mkdir -p "$home" || die "cannot create $home: set CUBIST_TOOLCHAIN_DIR to a folder you can write"
  (
    lock 9 "$home"
    [[ -e $prefix/.complete ]] && exit
    say "creating $what in $prefix ($size)"
    rm -rf "$prefix"
    # The solver would refuse CUDA 13 beside an older driver, though the simulator needs none.
    export CONDA_OVERRIDE_CUDA=13.0
    export CONDA_CHANNELS=conda-forge CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true
    run_installer "$home" env create --prefix "$prefix" --file "$specification" </dev/null >&2 ||
      die "$what could not be created (see above). The next run will try again."
    touch "$prefix/.complete"
  ) 9>"$home/lock"
}

# enter_environment SPECIFICATION: exports CUBIST_ENV, and all that makes CMake use it.
enter_environment() {
  check_platform
  local prefix
  prefix=${CUBIST_ENV:-$(environment_folder "$1")}
  prefix=$(realpath -ms -- "$prefix")
  [[ $prefix != *[:\;,]* ]] ||
    die "search paths cannot hold the ':', ';' or ',' in $prefix: set CUBIST_TOOLCHAIN_DIR"
  if [[ -n ${CUBIST_ENV-} ]]; then
    [[ -x $prefix/bin/clang++ ]] || die "CUBIST_ENV is $prefix, which has no bin/clang++"
  elif [[ ! -e $prefix/.complete ]]; then
    create_environment "$1" "$prefix" "the toolchain" "800 MB to download, 4 GB on disk"
  fi
  unset CFLAGS CXXFLAGS CPPFLAGS CMAKE_TOOLCHAIN_FILE
  export CUBIST_ENV=$prefix PATH=$prefix/bin:$PATH CC=clang CXX=clang++ LDFLAGS=-fuse-ld=lld
  export CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
}
