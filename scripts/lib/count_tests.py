"""Counts the tests of a CTest run, and says why any were skipped. Usage: count_tests.py FOLDER

FOLDER holds JUnit reports: CTest's own, ctest.xml, and one for each of its tests that ran many
cases in one process. Those cases are counted in that test's place.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element


def failed(case: Element) -> bool:
    return case.find("failure") is not None or case.find("error") is not None


def cases(folder: Path) -> Iterator[Element]:
    for test in ElementTree.parse(folder / "ctest.xml").iter("testcase"):
        report = folder / f"{test.get('name')}.xml"
        inner = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        yield from inner
        # A process can also fail outside its cases, as when it leaks.
        if not report.exists() or (failed(test) and not any(map(failed, inner))):
            yield test


def name_of(case: Element) -> str:
    suite, name = case.get("classname", ""), case.get("name", "")
    return name if suite == name else f"{suite}.{name}"


def why_skipped(case: Element) -> str | None:
    skip = case.find("skipped")
    if skip is None:
        return None
    if case.get("status") == "notrun":  # CTest's own, which gives only the exit code.
        return name_of(case)
    # GoogleTest's first line is the place in the source.
    return skip.get("message", "").strip().splitlines()[-1]


def main() -> None:
    every = list(cases(Path(sys.argv[1])))
    failures = [name_of(case) for case in every if failed(case)]
    skips = Counter(filter(None, map(why_skipped, every)))
    for reason, count in skips.most_common():
        print(f"{count:5} skipped: {reason}")
    for name in failures:
        print(f"      failed: {name}")
    passed = len(every) - len(failures) - skips.total()
    print(f"{len(every)} tests: {passed} passed, {skips.total()} skipped, {len(failures)} failed")


if __name__ == "__main__":
    main()
