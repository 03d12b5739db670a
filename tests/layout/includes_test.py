"""Checks that the sources' includes follow the arrows of the diagram in docs/architecture.md."""

import graphlib
import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("client", "kernels", "proto", "server")
SUFFIXES = (".h", ".cc", ".cu", ".cuh", ".hip")
PATH = rf"(?:{'|'.join(FOLDERS)})/[\w./]*"


class Diagram:
    """A box holds the files that start with a path in its label; the longest path wins."""

    def __init__(self, text):
        self.boxes, arrows = {}, {}
        for box, label, targets in re.findall(r'^  (\w+)\["(.*)"\](?: --> (.*))?$', text, re.M):
            self.boxes.update(dict.fromkeys(re.findall(PATH, label), box))
            arrows[box] = re.findall(r"\w+", targets)
        self.reach = {}
        for box in graphlib.TopologicalSorter(arrows).static_order():  # Raises on a cycle.
            self.reach[box] = {box}.union(*(self.reach[target] for target in arrows[box]))

    def box_of(self, path):
        return self.boxes[max(filter(path.startswith, self.boxes), key=len)]

    def allows(self, source, included):
        return self.box_of(included) in self.reach[self.box_of(source)]


def includes():
    for folder in FOLDERS:
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in SUFFIXES:
                # The generated headers, such as mla/v1/decode.pb.h, belong to proto/.
                text = re.sub(r'"[\w/]+(\.grpc)?\.pb\.h"', '"proto/generated.h"', file.read_text())
                for included in re.findall(r'^#include "(\w+/.*)"', text, re.M):
                    if included.startswith(FOLDERS):
                        yield str(file.relative_to(ROOT)), included


class Includes(unittest.TestCase):
    diagram = Diagram((ROOT / "docs/architecture.md").read_text())

    def test_follow_the_arrows(self):
        found = list(includes())
        self.assertGreater(len(found), 100)
        self.assertEqual([pair for pair in found if not self.diagram.allows(*pair)], [])

    def test_one_against_them_would_be_seen(self):
        self.assertFalse(self.diagram.allows("kernels/device.h", "server/base/errors.h"))
        self.assertFalse(self.diagram.allows("server/cache/cache.h", "server/engine/engine.h"))
        self.assertFalse(self.diagram.allows("server/engine/engine.h", "proto/generated.h"))


if __name__ == "__main__":
    unittest.main()
