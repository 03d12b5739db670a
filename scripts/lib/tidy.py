"""Runs clang-tidy over the given files, and accounts for every one of them.

Usage, from the checkout's root: tidy.py BUILD_DIR JOBS FILE...

A unity build reaches its sources through #include, where clang-tidy by default reports nothing.
So the filter here covers all our folders, and the compiler's own list of what it read decides
whether a file was checked. CUDA and HIP sources are parsed as for their devices, CUDA only where
the build found a toolkit.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path.cwd()
SOURCES = {".c", ".cc", ".cpp", ".cxx", ".cu"}
CUDA_FOLDERS = (ROOT / "kernels/cuda", ROOT / "tests/sm90")
# These misfire on kernels: they cannot tell one asm string from another, take two constants that
# are equal in one instantiation for a slip, and do not know shared memory or its addresses.
NOT_FOR_KERNELS = (
    "-bugprone-branch-clone,-misc-redundant-expression,"
    "-bugprone-dynamic-static-initializers,-performance-no-int-to-ptr"
)
INCLUDED = re.compile(r"^\.+ (.+)\n", re.MULTILINE)  # A line of the compiler's -H.
NOISE = re.compile(r"^(\d+ warnings? generated|\[\d+/\d+\] .*Processing file).*\n", re.MULTILINE)


def sources_of(unit: Path) -> set[Path]:
    if unit.parent.name != "Unity":
        return {unit.resolve()}
    return {Path(name).resolve() for name in re.findall(r'#include "(.+)"', unit.read_text())}


def is_stand_in(path: Path) -> bool:
    """Whether it is compiled only where a GPU toolkit is missing, so may have no entry here."""
    return path.name.endswith("_absent.cc")


def cuda_toolkit(build: Path) -> Path:
    cache = (build / "CMakeCache.txt").read_text()
    nvcc = re.findall(r"^CMAKE_CUDA_COMPILER:\w+=(.+)", cache, re.MULTILINE)[0]
    return Path(nvcc).resolve().parent.parent


def options_for(build: Path, unit: Path) -> list[str]:
    """What follows the file's name. After `--` come flags to use in place of the build's."""
    flags = ["--", "-std=c++20", f"-I{ROOT}"]
    kernel = [f"--checks={NOT_FOR_KERNELS}", *flags, "--offload-device-only", "-nogpulib"]
    if unit.suffix == ".hip":
        return [*kernel, "-xhip", "--offload-arch=gfx950", "-nogpuinc"]
    if unit.suffix == ".cu":
        return [*kernel, "-xcuda", "--offload-arch=sm_90a", f"--cuda-path={cuda_toolkit(build)}"]
    if unit.parent.name == "Unity":
        return ["--checks=-bugprone-suspicious-include"]
    return flags if is_stand_in(unit) else []


def tidy(build: Path, unit: Path) -> tuple[bool, set[Path]]:
    """Prints the unit's findings. Returns whether it has none, and the files that it is made of."""
    ours = re.sub(r"([][.*+?(){}|^$\\])", r"\\\1", str(ROOT))
    command = [
        "clang-tidy-22",
        "--quiet",
        f"-p={build}",
        f"--config-file={ROOT / '.clang-tidy'}",
        f"--header-filter=^{ours}/(client|deploy|kernels|proto|server|tests)/",
        "--extra-arg=-H",
        "--extra-arg=-Wno-unknown-warning-option",
        str(unit),
        *options_for(build, unit),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout + NOISE.sub("", INCLUDED.sub("", result.stderr)), end="", flush=True)
    read = {unit, *map(Path, set(INCLUDED.findall(result.stderr)))}
    return result.returncode == 0, {path.resolve() for path in read}


def main() -> int:
    build, jobs = Path(sys.argv[1]), int(sys.argv[2])
    files = {Path(name).resolve() for name in sys.argv[3:]}
    compiled = {Path(e["file"]) for e in json.loads((build / "compile_commands.json").read_text())}
    compiled.update(path for path in files if is_stand_in(path) or path.suffix == ".hip")
    units = [unit for unit in compiled if sources_of(unit) & files]
    # The largest first, so that no job is left running alone at the end.
    units.sort(key=lambda unit: -sum(source.stat().st_size for source in sources_of(unit)))
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda unit: tidy(build, unit), units))

    unread = files.difference(*(read for _, read in results))
    has_cuda = any(unit.suffix == ".cu" for unit in compiled)
    escaped = False
    for path in sorted(unread):
        needs_cuda = path.suffix == ".cu" or any(
            path.is_relative_to(folder) for folder in CUDA_FOLDERS
        )
        if path.suffix in SOURCES and (has_cuda or not needs_cuda):
            print(f"{path.relative_to(ROOT)}: error: no CMake target compiles this file")
            escaped = True
        else:
            print(
                f"{path.relative_to(ROOT)}: note: not checked, as no source checked here reads it"
            )
    print(f"clang-tidy read {len(files - unread)} of {len(files)} files, in {len(units)} units")
    return 0 if all(clean for clean, _ in results) and not escaped else 1


if __name__ == "__main__":
    sys.exit(main())
