#!/usr/bin/env bash
# Usage: contract_test.sh [--update]
#
# buf lint, and buf breaking against released.binpb. --update makes today's contract the released
# one, if it breaks nothing.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
proto=$here/../../proto
released=$here/released.binpb
PATH=$here/../../.tools/bin:$PATH
command -v buf >/dev/null || { echo "buf is not installed" && exit 77; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export BUF_CACHE_DIR=$scratch/cache

buf lint "$proto"
buf breaking "$proto" --against "$released"
[[ ${1:-} != --update ]] || buf build "$proto" --exclude-source-info --output "$released"

# What has been added must be recorded, or it could be broken later unseen.
if ! buf breaking "$released" --against "$proto" --config "$proto/buf.yaml"; then
  echo "The contract has grown: run $0 --update"
  exit 1
fi

# The check can fail.
cp -r "$proto" "$scratch/proto"
sed -i 's/uint32 heads = 2;/uint32 heads = 22;/' "$scratch/proto/mla/v1/decode.proto"
if buf breaking "$scratch/proto" --against "$released" >"$scratch/said"; then exit 1; fi
grep -q '"heads".* was deleted' "$scratch/said"
