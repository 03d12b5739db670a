"""The table of results that mla-bench starts, and that the comparison with the peers adds to."""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path

COLUMNS = "peer,version,kv_format,batch,kv_len,heads,q_len,median_us,kv_gb_per_s,rel_l2_error"
SPARSE = "-sparse"  # Ends a peer's name in a row of sparse attention.
SPARSE_CONTEXT = 16384  # Rows that a sequence holds when only some are listed.
BUILDS = Path(__file__).with_name("flashmla-builds.csv")


@dataclass(frozen=True, order=True)
class Shape:
    batch: int
    kv_len: int  # The rows that a query token attends to.
    heads: int = 16
    q_len: int = 1
    sparse: bool = False

    @staticmethod
    def parse(text: str) -> "Shape":
        number = "([1-9][0-9]*)"
        found = re.fullmatch(f"(sparse:)?{number}x{number}(?:x{number})?(?:x{number})?", text)
        if not found:
            raise ValueError(f"shape {text!r}: expected [sparse:]BATCHxLENGTH[xHEADS[xTOKENS]]")
        sparse, batch, kv_len, heads, q_len = found.groups()
        if sparse and int(kv_len) > SPARSE_CONTEXT:
            raise ValueError(f"shape {text!r}: expected at most {SPARSE_CONTEXT} listed rows")
        return Shape(int(batch), int(kv_len), int(heads or 16), int(q_len or 1), bool(sparse))

    def __str__(self) -> str:
        return "sparse:" * self.sparse + f"{self.batch}x{self.kv_len}x{self.heads}x{self.q_len}"


@dataclass(frozen=True)
class Series:
    peer: str
    kv_format: str


Times = dict[Series, dict[Shape, float]]  # Microseconds a step.


def csv_row(series: Series, version: str, shape: Shape, step_us: float, error: float) -> str:
    sizes = f"{shape.batch},{shape.kv_len},{shape.heads},{shape.q_len}"
    peer = series.peer + SPARSE * shape.sparse
    return f"{peer},{version},{series.kv_format},{sizes},{step_us:.2f},,{error:.3g}\n"


def read_times(table: Path) -> Times:
    """Of two rows for the same case, the later counts."""
    times: Times = {}
    for row in csv.DictReader(table.read_text().splitlines()):
        peer = row["peer"].removesuffix(SPARSE)
        sizes = (
            int(row["batch"]),
            int(row["kv_len"]),
            int(row["heads"] or 16),
            int(row["q_len"] or 1),
        )
        shape = Shape(*sizes, sparse=peer != row["peer"])
        times.setdefault(Series(peer, row["kv_format"]), {})[shape] = float(row["median_us"])
    return times


def as_upstream(times: Times) -> Times:
    """Gives FlashMLA the time of its own build, where that is faster than the one in vLLM's wheel.

    The two were timed side by side on an H100. A dense bf16 shape of two tokens was not, and takes
    the ratio of the same rows with 128 heads and one token.
    """
    ratios = {
        (row["kv_format"], Shape.parse(row["shape"])): float(row["upstream_us"])
        / float(row["wheel_us"])
        for row in csv.DictReader(BUILDS.read_text().splitlines())
    }

    def ratio(series: Series, shape: Shape) -> float:
        if series.peer != "flashmla":
            return 1
        if series.kv_format == "bf16" and shape.q_len == 2:
            shape = replace(shape, heads=128, q_len=1)
        return ratios.get((series.kv_format, shape), 1)

    return {
        series: {shape: step_us * ratio(series, shape) for shape, step_us in by_shape.items()}
        for series, by_shape in times.items()
    }
