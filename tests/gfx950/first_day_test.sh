#!/usr/bin/env bash
# scripts/check-mi355x reports every step, whatever becomes of the others. Stand-ins play the programs.
set -euo pipefail
check=$(realpath "$(dirname "$0")/../../scripts/check-mi355x")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir bin
ulimit -S -c hard
echo 'Some clang version 7' >mla_gfx950.hsaco

stand_in() {
  printf '#!/bin/sh\n%s\n' "$2" >"bin/$1"
  chmod +x "bin/$1"
}
# expect CODE FILE TEXT...
expect() {
  local code=0 text
  MLA_BUILD_DIR=$scratch "$check" --no-build report.md >log 2>&1 || code=$?
  ((code == $1)) || { cat log && echo "exit code $code, expected $1" && exit 1; }
  for text in "${@:3}"; do
    grep -qF -- "$text" "$2" || { cat "$2" && echo "$2 lacks: $text" && exit 1; }
  done
}

stand_in mla-bench 'echo "hip (mfma kernels) on A card, default precision"'
# shellcheck disable=SC2016  # The stand-in expands it.
for name in gfx950 kernels c_api server; do stand_in ${name}_test 'echo "on $MLA_TEST_BACKEND, core $(ulimit -c)"'; done
expect 0 report.md 'on A card' 'Some clang version 7' 'on hip, core 0' '- NUMA balancing: ' \
  '| Benchmark, plain kernels | passed |' '| Measured costs | passed |'

stand_in kernels_test 'echo "Memory access fault"; exit 134'
stand_in c_api_test 'echo "[==========] 0 tests from 0 test suites ran."'
expect 1 report.md 'Memory access fault' '| Backend suite, fp8 | FAILED with exit code 134 |' \
  '| Library | FAILED: no test ran |' '| Server | passed |'

cp report.md earlier.md
stand_in mla-bench 'echo "mla-bench: the HIP runtime finds no AMD GPU" >&2; exit 1'
expect 1 log 'finds no AMD GPU'
cmp report.md earlier.md
