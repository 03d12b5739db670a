"""Draws a CSV of mla-bench as an SVG: how fast each kernel gets through the cache, by shape.

Shows the shapes with 16 heads and one query token, which memory limits.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# By the CSV's name: a title, and the bytes of a row without its scales.
FORMATS = {"bf16": ("bf16", 1152), "fp8_e4m3": ("fp8", 576), "mxfp4": ("MXFP4", 288)}
# By the CSV's name: a label and a colour. The colours stay apart for colour-blind readers.
PEERS = {
    "stream-read": ("Only reading the rows", "#bbbbbb"),
    "mla-serve": ("mla-serve", "#0072b2"),
    "flashinfer-fa3": ("FlashInfer", "#e69f00"),
    "flashmla": ("FlashMLA", "#009e73"),
    "vllm-flashmla-dense-fp8": ("vLLM's FlashMLA, fp8 query", "#cc79a7"),
}
OURS = ("mla-serve", "stream-read")

Shape = tuple[int, int]  # Batch and length.


@dataclass
class Series:
    label: str
    colour: str
    step_us: dict[Shape, float]


Panel = dict[str, Series]  # By peer.


def read_panels(table: Path, suffix: str = "") -> dict[str, Panel]:
    """By format. `suffix` is added to every label."""
    panels: dict[str, Panel] = {}
    for row in csv.DictReader(table.read_text().splitlines()):
        if row["peer"] not in PEERS or (row["heads"], row["q_len"]) not in (("16", "1"), ("", "")):
            continue
        label, colour = PEERS[row["peer"]]
        panel = panels.setdefault(row["kv_format"], {})
        series = panel.setdefault(row["peer"], Series(label + suffix, colour, {}))
        shape = (int(row["batch"]), int(row["kv_len"]))
        series.step_us.setdefault(shape, float(row["median_us"]))
    return panels


def draw_panel(axes: Any, kv_format: str, panel: Panel) -> None:
    title, row_bytes = FORMATS[kv_format]
    shapes = sorted(panel["mla-serve"].step_us, key=lambda shape: (shape[0] * shape[1], shape))
    width = 0.84 / len(panel)
    for place, series in enumerate(panel[peer] for peer in PEERS if peer in panel):
        offset = (place - (len(panel) - 1) / 2) * width
        timed = [(at, s, series.step_us[s]) for at, s in enumerate(shapes) if s in series.step_us]
        bars = axes.bar(
            [at + offset for at, _, _ in timed],
            [batch * length * row_bytes / us / 1000 for _, (batch, length), us in timed],
            width,
            color=series.colour,
            label=series.label,
        )
        times = [f"{us:.1f}" if us < 100 else f"{us:.0f}" for _, _, us in timed]
        axes.bar_label(bars, times, fontsize=7, rotation=90, padding=2)
    axes.set_xticks(range(len(shapes)), [f"{batch} x {length:,}" for batch, length in shapes])
    axes.set_ylabel(f"{title} cache, GB/s")
    axes.margins(x=0.01, y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(panel), frameon=False)


def draw(panels: dict[str, Panel], chart: Path) -> None:
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "mla"})
    figure = Figure(figsize=(10, 0.5 + 2.6 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharey=True, squeeze=False)[:, 0]
    for axes, (kv_format, panel) in zip(column, panels.items(), strict=True):
        draw_panel(axes, kv_format, panel)
    column[-1].set_xlabel("Batch x length. Taller is faster; the labels are microseconds a step.")
    figure.savefig(chart, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="as written by mla-bench --csv")
    parser.add_argument("chart", type=Path, help="the .svg or .png file to write")
    parser.add_argument("--recorded", type=Path, help="a CSV for the peers that the first lacks")
    options = parser.parse_args()
    if options.chart.suffix not in (".svg", ".png"):
        parser.error(f"the chart is {options.chart}, expected a name that ends in .svg or .png")
    try:
        panels = read_panels(options.csv)
        recorded = read_panels(options.recorded, " (recorded)") if options.recorded else {}
    except OSError as error:
        parser.error(str(error))
    except (KeyError, TypeError, ValueError) as error:
        parser.error(f"expected the columns that mla-bench writes: {error}")
    panels = {name: panels[name] for name in FORMATS if "mla-serve" in panels.get(name, {})}
    if not panels:
        parser.error(f"{options.csv} has no mla-serve row with 16 heads and one query token")
    for kv_format, panel in panels.items():
        for peer, series in recorded.get(kv_format, {}).items():
            if peer not in OURS:
                panel.setdefault(peer, series)
    draw(panels, options.chart)


if __name__ == "__main__":
    main()
