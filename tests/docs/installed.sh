#!/usr/bin/env bash
# installed.sh CMAKE PYTHON SCRIPT FOLDER: installs the manual alone with its install SCRIPT, and
# checks the copy in FOLDER of the prefix.
set -euo pipefail

cmake=$1 python=$2 script=$3 folder=$4
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT

"$cmake" "-DCMAKE_INSTALL_PREFIX=$prefix" -P "$script" >/dev/null
here=$(dirname -- "${BASH_SOURCE[0]}")
diff --recursive --exclude=CMakeLists.txt "$here/../../samples" "$prefix/$folder/samples"
"$python" "$here/check_links.py" "$prefix/$folder"
