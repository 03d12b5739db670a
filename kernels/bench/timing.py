"""Times several kernels in interleaved rounds, so that all meet the same clocks and temperature."""

import statistics
import time
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from problem import Kernel

MIN_STEPS = 20
ROUNDS, ROUND_REPLAYS = 3, 5
# The card slows down for about a tenth of a second after it has drawn too much. Without a rest, a
# kernel would pay for the one before it.
REST_SECONDS = 0.1


@dataclass
class Timing:
    kernel: Kernel
    steps: int
    graph: torch.cuda.CUDAGraph
    output: torch.Tensor  # Written by the graph's last step.
    replay_ms: list[float] = field(default_factory=list)

    @property
    def step_us(self) -> float:
        return statistics.median(self.replay_ms) * 1000 / self.steps


def capture(kernel: Kernel) -> Timing:
    # Whole rounds of the copies, so that a replay starts with the coldest.
    steps = -(-MIN_STEPS // kernel.copies) * kernel.copies
    kernel.attend(0)  # The first call may load code or plan, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(steps):
            output = kernel.attend(step % kernel.copies)
    output.fill_(torch.nan if output.is_floating_point() else -1)
    return Timing(kernel, steps, graph, output)


def take_turn(timing: Timing, load_seconds: float) -> None:
    time.sleep(0 if load_seconds else REST_SECONDS)
    end = time.monotonic() + load_seconds
    while time.monotonic() < end:
        timing.graph.replay()
        torch.cuda.synchronize()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUND_REPLAYS + 1)]
    for mark in marks:  # The replay before the first mark warms up.
        timing.graph.replay()
        mark.record()
    torch.cuda.synchronize()
    timing.replay_ms += [a.elapsed_time(b) for a, b in pairwise(marks)]


def race(timings: list[Timing], load_seconds: float) -> None:
    """Each kernel runs for `load_seconds` before its turn is timed. Each round starts elsewhere."""
    for round_index in range(ROUNDS):
        first = round_index * len(timings) // ROUNDS
        for timing in timings[first:] + timings[:first]:
            take_turn(timing, load_seconds)
