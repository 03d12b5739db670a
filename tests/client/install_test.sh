#!/usr/bin/env bash
# Usage: install_test.sh install|bundle BUILD_DIR PYTHON
# The programs must work once they are installed or bundled, and then moved.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
kind=$1 build=$2 python=$3
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
  echo "$*" >&2
  exit 1
}

if [[ $kind == install ]]; then
  cmake --install "$build" --prefix first
else
  command -v patchelf || exit 77
  MLA_BUILD_DIR=$build "$root/scripts/bundle" first mla-server mla-client
fi
mv first "moved away"
prefix="$scratch/moved away"

for program in "$prefix"/bin/*; do
  "$program" --help >/dev/null
  [[ $(ldd "$program") != *"$build/"* ]] || fail "$program loads a library from the build folder"
done
"$python" -B "$root/client/examples/demo.py" --bin="$prefix/bin" --backend=cpu

if [[ $kind == bundle ]]; then
  outside=$(ldd "$prefix"/bin/* | grep -E 'lib(grpc|absl|protobuf|ssl)' | grep -vF "$prefix" || true)
  [[ -z $outside ]] || fail "loaded from outside the bundle: $outside"
  exit 0
fi

! grep -rF -e "$root/" -e "$build/" "$prefix"/lib*/cmake || fail "the package names the checkout"
cmake -S "$root/client/examples/cpp" -B example -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
cmake --build example
PYTHONPATH=$root/client/examples "$python" -B - "$prefix/bin" <<'PYTHON'
import pathlib, subprocess, sys
from mla_commands import private_server

with private_server(pathlib.Path(sys.argv[1]), "--backend=cpu") as client:
    printed = subprocess.check_output(["example/example", client.target], text=True)
assert printed == "8192 values, the first 2\n", printed
PYTHON
