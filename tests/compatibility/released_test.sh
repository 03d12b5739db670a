#!/usr/bin/env bash
# Usage: released_test.sh c|cpp|python BUILD_DIR
#
# Programs of the released commit, taken from git's history, against today's server and libraries.
set -euo pipefail
released_commit=9dcfae60c8b6bbc81f335bdcbb3546feb6bab582

root=$(realpath "$(dirname "$0")/../..")
part=$1 build=$2
python=$root/.venv-test/bin/python
if ! git -C "$root" cat-file -e "$released_commit" || [[ ! -x $python ]]; then
  echo "This needs a clone with history, and the .venv-test of scripts/test"
  exit 77
fi
old=$build/released/$released_commit-$part # Kept, so that the next run builds nothing.
mkdir -p "$old"
git -C "$root" archive "$released_commit" | tar -x -C "$old"
cd "$old"

# A program that was compiled with the released header runs on today's library.
check_c() {
  cc -std=c99 -Ikernels/c_api/include tests/c_api/installed/mean.c -o mean \
    "-L$build/lib" "-Wl,-rpath,$build/lib" -lmla_kernels
  ./mean cpu
}

# The released mla-client, and so its library, gets right answers on every transport.
check_cpp() {
  cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=None -DMLA_BUILD_TESTS=OFF -DMLA_CUDA=OFF \
    -DMLA_HIP=OFF -DMLA_STATIC_GRPC=OFF
  cmake --build build --parallel 1 --target mla-client
  ln -sf "$build/bin/mla-server" build/bin/
  "$python" -B tests/client/examples_test.py "$old/build/bin"
  PYTHONPATH=client/examples "$python" -B - "$old/build/bin" <<'PYTHON'
import pathlib, subprocess, sys
import numpy as np
from mla_commands import causal_attention, head_errors, private_server

programs = pathlib.Path(sys.argv[1])
with private_server(programs, "--backend=cpu", "--allow-shared-memory") as client:
    for transport in ("unary", "stream", "shm"):
        # The benchmark checks an answer against the float64 reference first.
        flags = [f"--target={client.target}", f"--transport={transport}", "--calls=5"]
        subprocess.run([programs / "mla-client", "bench", "--batch=3", *flags], check=True)

# It predates this format, so its benchmark cannot judge the rows. These are exact in it.
query, rows = np.random.default_rng(1).integers(-4, 5, (2, 8, 576)).astype(np.float32)
np.save("query.npy", query)
np.save("rows.npy", rows)
with private_server(programs, "--backend=cpu", "--kv-format=flashmla") as client:
    output = client.decode(pathlib.Path("query.npy"), pathlib.Path("rows.npy"), 0.01)
assert head_errors(output, causal_attention(query[None], rows, 0.01)[0]).max() < 0.006
PYTHON
}

# The released Python client passes its own tests, but for one that a fault of its own can fail,
# and two that expect nine query tokens, and lists of 2,049 rows, to be too many.
# It also passes today's tests of the flashmla cache format, which it predates.
check_python() {
  cd tests/python
  cp "$root/tests/python/client/flashmla_test.py" client/
  local newer='not host_tier_and_the_store and not moves_to_another_format' # It has neither.
  MLA_BIN=$build/bin "$python" -B -m pytest -q client \
    -k "not test_ctrl_c and not max_query_tokens and not max_listed_rows and $newer"
}

"check_$part"
