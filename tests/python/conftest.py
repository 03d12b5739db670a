"""Compiles the contract, as the package's build does, and offers servers and clients."""

import os

import hatch_build

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Other tests run beside these.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
hatch_build.compile_contract()

pytest_plugins = ["harness"]
