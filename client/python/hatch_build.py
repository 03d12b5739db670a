"""Compiles the wire contract into the package, with the protoc that grpcio-tools carries."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
PROTO = HERE.parent.parent / "proto"
SOURCE = "mla/v1/decode.proto"
COMPILED = HERE / "src" / "mla_client" / "decode.binpb"


def compile_contract() -> None:
    if (HERE / "PKG-INFO").exists():
        return  # An sdist, which has it compiled.
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "--descriptor_set_out", str(COMPILED)]
    subprocess.run([*protoc, "--proto_path=.", SOURCE], cwd=PROTO, check=True)


class ContractHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compile_contract()
