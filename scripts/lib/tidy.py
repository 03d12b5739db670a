"""Runs clang-tidy over the given files, and accounts for every one of them.

Usage, from the checkout's root: tidy.py BUILD_DIR JOBS FILE...

A unity build reaches its sources through #include, where clang-tidy by default reports nothing.
So the filter here covers all our folders, and the compiler's own list of what it read decides
whether a file was checked.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path.cwd()
HOST_SOURCES = {".c", ".cc", ".cpp", ".cxx"}
CUDA_FOLDERS = (ROOT / "kernels/sm90", ROOT / "tests/sm90")
INCLUDED = re.compile(r"^\.+ (.+)\n", re.MULTILINE)  # A line of the compiler's -H.
NOISE = re.compile(r"^\d+ warnings? generated.*\n", re.MULTILINE)


def sources_of(unit: Path) -> set[Path]:
    if unit.parent.name != "Unity":
        return {unit.resolve()}
    return {Path(name).resolve() for name in re.findall(r'#include "(.+)"', unit.read_text())}


def is_stand_in(path: Path) -> bool:
    """Whether it is compiled only where a GPU toolkit is missing, so may have no entry here."""
    return path.name.endswith("_absent.cc")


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
        *(["--checks=-bugprone-suspicious-include"] if unit.parent.name == "Unity" else []),
        str(unit),
        *(["--", "-std=c++20", f"-I{ROOT}"] if is_stand_in(unit) else []),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout + NOISE.sub("", INCLUDED.sub("", result.stderr)), end="", flush=True)
    read = {unit, *map(Path, set(INCLUDED.findall(result.stderr)))}
    return result.returncode == 0, {path.resolve() for path in read}


def main() -> int:
    build, jobs = Path(sys.argv[1]), int(sys.argv[2])
    files = {Path(name).resolve() for name in sys.argv[3:]}
    compiled = {Path(e["file"]) for e in json.loads((build / "compile_commands.json").read_text())}
    compiled.update(filter(is_stand_in, files))
    units = [unit for unit in compiled if unit.suffix in HOST_SOURCES and sources_of(unit) & files]
    # The largest first, so that no job is left running alone at the end.
    units.sort(key=lambda unit: -sum(source.stat().st_size for source in sources_of(unit)))
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda unit: tidy(build, unit), units))

    unread = files.difference(*(read for _, read in results))
    has_cuda = any(unit.suffix == ".cu" for unit in compiled)
    escaped = False
    for path in sorted(unread):
        needs_cuda = any(path.is_relative_to(folder) for folder in CUDA_FOLDERS)
        if path.suffix in HOST_SOURCES and (has_cuda or not needs_cuda):
            print(f"{path.relative_to(ROOT)}: error: no CMake target compiles this file")
            escaped = True
        else:
            print(f"{path.relative_to(ROOT)}: note: not checked, as no host code here reads it")
    print(f"clang-tidy read {len(files - unread)} of {len(files)} files, in {len(units)} units")
    return 0 if all(clean for clean, _ in results) and not escaped else 1


if __name__ == "__main__":
    sys.exit(main())
