#!/usr/bin/env bash
# Usage: bench_script_test.sh BUILD_DIR
# scripts/bench must turn a bundle alone into a table and a chart of the same figures.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
command -v patchelf || exit 77
python3 -c 'import matplotlib' 2>/dev/null || /usr/bin/python3 -c 'import matplotlib' || exit 77
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
  echo "$*" >&2
  exit 1
}

MLA_BUILD_DIR=$1 "$root/scripts/bundle" bundle mla-bench
bundle/scripts/bench --backend=cpu --shapes=2x300 'a run.csv'
for format in bf16 fp8_e4m3 mxfp4; do
  for peer in mla-serve stream-read; do
    grep -q "^$peer,[^,]*,$format,2,300," 'a run.csv' || fail "the table lacks $peer in $format"
  done
done
for text in '2 x 300' mla-serve 'Only reading the rows' 'MXFP4 cache, GB/s'; do
  grep -qF ">$text<" 'a run.svg' || fail "the chart lacks $text"
done
! grep -q recorded 'a run.svg' || fail "the chart sets a CPU beside an H100's figures"

cp 'a run.csv' before.csv
! bundle/scripts/bench --backend=cpu --shapes=2x0 'a run.csv' || fail "a wrong shape passed"
cmp 'a run.csv' before.csv
