"""Draws a table of scripts/bench as an SVG.

With 128 queries a sequence or more, arithmetic is the limit. With 16, memory is.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from summary import GROUPS
from table import Series, Shape, Times, as_upstream, read_times

# These stay apart for colour-blind readers.
GREY, BLUE, SKY, ORANGE, GREEN = "#bbbbbb", "#0072b2", "#56b4e9", "#e69f00", "#009e73"
ROW_FLOPS = 2 * (576 + 512)  # For each query.


@dataclass
class Panel:
    group: str
    axis_label: str
    work: Callable[[Shape], float]  # Over microseconds, this is a bar's height.
    bars: dict[Series, tuple[str, str]]  # Labels and colours. The panel needs the first of ours.


def wide_panel(name: str, kv_format: str, precision: str) -> Panel:
    bars = {
        Series("mla-serve", kv_format): ("mla-serve", BLUE),
        Series(f"mla-serve-{precision}", kv_format): (f"mla-serve, {precision} arithmetic", SKY),
        Series("flashmla", kv_format): (f"FlashMLA, {precision} arithmetic", GREEN),
        Series("flashinfer-fa3", kv_format): ("FlashInfer", ORANGE),
    }
    return Panel(
        "wide",
        f"{name} cache, TFLOP/s",
        lambda shape: shape.batch * shape.kv_len * shape.heads * shape.q_len * ROW_FLOPS / 1e6,
        bars,
    )


def narrow_panel(name: str, kv_format: str, row_bytes: int) -> Panel:
    bars = {
        Series("mla-serve", kv_format): ("mla-serve", BLUE),
        Series("flashmla", kv_format): (f"FlashMLA, {name} arithmetic", GREEN),
        Series("flashinfer-fa3", kv_format): ("FlashInfer", ORANGE),
        Series("stream-read", kv_format): ("Only reading the rows", GREY),
    }
    label = f"{name} cache, GB/s"
    return Panel(
        "16 queries", label, lambda shape: shape.batch * shape.kv_len * row_bytes / 1e3, bars
    )


PANELS = [
    wide_panel("bf16", "bf16", "bf16"),
    wide_panel("fp8", "fp8_e4m3", "fp8"),
    narrow_panel("bf16", "bf16", 1152),
    narrow_panel("fp8", "fp8_e4m3", 576),
    narrow_panel("MXFP4", "mxfp4", 288),
]


def shapes_of(panel: Panel, times: Times) -> list[Shape]:
    ours = times.get(next(iter(panel.bars)), {})
    return sorted(filter(GROUPS[panel.group], ours), key=lambda shape: (panel.work(shape), shape))


def draw_panel(axes: Any, panel: Panel, times: Times) -> None:
    shapes = shapes_of(panel, times)
    present = [series for series in panel.bars if series in times]
    width = 0.84 / len(present)
    for place, series in enumerate(present):
        offset = (place - (len(present) - 1) / 2) * width
        timed = [(at, s, times[series][s]) for at, s in enumerate(shapes) if s in times[series]]
        label, colour = panel.bars[series]
        bars = axes.bar(
            [at + offset for at, _, _ in timed],
            [panel.work(shape) / us for _, shape, us in timed],
            width,
            color=colour,
            label=label,
        )
        texts = [f"{us:.1f}" if us < 100 else f"{us:.0f}" for _, _, us in timed]
        axes.bar_label(bars, texts, fontsize=7, rotation=90, padding=2)
    ticks = [
        f"{s.batch} x {s.kv_len:,}\n{s.heads} heads" + f" x {s.q_len}" * (s.q_len > 1)
        for s in shapes
    ]
    axes.set_xticks(range(len(shapes)), ticks, fontsize=7.5)
    axes.set_ylabel(panel.axis_label)
    axes.margins(x=0.01, y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(present), frameon=False)


def draw(panels: list[Panel], times: Times, chart: Path) -> None:
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "mla"})
    figure = Figure(figsize=(11, 0.4 + 2.3 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, panel in zip(column, panels, strict=True):
        draw_panel(axes, panel, times)
    column[-1].set_xlabel(
        "Batch x length, heads x query tokens. Taller is faster; labels are microseconds a step."
    )
    figure.savefig(chart, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("chart", type=Path, help="the .svg or .png file to write")
    options = parser.parse_args()
    if options.chart.suffix not in (".svg", ".png"):
        parser.error(f"the chart is {options.chart}, expected a name that ends in .svg or .png")
    try:
        times = as_upstream(read_times(options.csv))
    except OSError as error:
        parser.error(str(error))
    except (KeyError, TypeError, ValueError) as error:
        parser.error(f"expected the columns that mla-bench writes: {error}")
    if panels := [panel for panel in PANELS if shapes_of(panel, times)]:
        draw(panels, times, options.chart)
    else:
        print(f"No chart: {options.csv} has no dense shape with 16 queries, or with 128 or more")


if __name__ == "__main__":
    main()
