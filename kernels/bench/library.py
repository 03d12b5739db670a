"""Times what the mla_kernels package adds to attention on an NVIDIA GPU.

That is the kernels that plan, what their plans lose to the host's, and an eager call's host time.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mla_kernels
import ours
import torch
from flashmla import FlashMla
from mla_kernels import flash_mla
from problem import LATENT, PAGE_TOKENS, ROTATION_BYTES, ROW, Kernel
from timing import capture, race

SCALE = 1 / 24
LOAD_SECONDS = 0.002
# The caches and heads of the narrow kernels and the wide one.
KERNELS = [(torch.bfloat16, 16), *((torch.float8_e4m3fn, heads) for heads in (16, 32, 128))]
# So few that the launches never wait for room in the GPU's queue.
EAGER_CALLS, EAGER_ROUNDS = 100, 21


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


def ragged(seed: int, items: int | None = None) -> list[int]:
    """1 to 512 items, the longest 512 to 65,536 rows and up to 100 times the shortest."""
    draw = random.Random(seed).random
    items, longest = items or int(512 ** draw()), 512 * 128 ** draw()
    return [int(longest / 100 ** draw()) for _ in range(items)]


def shuffled_pages(lengths: list[int]) -> tuple[torch.Tensor, int]:
    """A block table, and the number of its pages."""
    used = torch.arange(0, max(lengths), PAGE_TOKENS) < torch.tensor(lengths)[:, None]
    pages = torch.randperm(int(used.sum()), dtype=torch.int32)
    return pages.new_full(used.shape, -1).masked_scatter(used, pages).cuda(), len(pages)


def graph_us(steps: list[Callable[[int], torch.Tensor]], copies: int = 1) -> list[float]:
    timings = [capture(Kernel("", "", "", copies, step, torch.clone)) for step in steps]
    race(timings, LOAD_SECONDS)
    for timing in timings:
        torch.testing.assert_close(timing.output, timings[0].output, atol=0.05, rtol=0.02)
    return [timing.step_us for timing in timings]


def time_planning() -> None:
    def report(case: str, plan: Callable[..., object], *tensors: torch.Tensor) -> None:
        def step(heads: int, _copy: int) -> torch.Tensor:
            plan(*tensors, heads=heads)
            return nothing

        narrow, wide = graph_us([partial(step, 16), partial(step, 128)])
        print(f"planning {case}: {narrow:.2f} us at 16 heads, {wide:.2f} at 128")

    nothing = normal(0)
    for items in (4, 64, 128, 256):
        for name, lengths in (("8,192 rows", [8192] * items), ("ragged", ragged(0, items))):
            table, pages = shuffled_pages(lengths)
            cache = torch.empty(pages, PAGE_TOKENS, ROW, dtype=torch.bfloat16, device="cuda")
            rows = table.new_tensor(lengths)
            for tokens in (1, 2):
                plan = partial(mla_kernels.plan, query_tokens=tokens)
                report(f"{items} items x {tokens} tokens, {name}", plan, cache, table, rows)
        lists = torch.randint(-1, pages * PAGE_TOKENS, (items, 2048), device="cuda").int()
        report(f"{items} lists of 2,048", mla_kernels.plan_sparse, cache, lists)
        lists[:, 512:] = -1
        report(f"{items} lists of 2,048, mostly -1", mla_kernels.plan_sparse, cache, lists)


def device_over_host(pool: torch.Tensor, lengths: list[int], heads: int) -> tuple[float, float]:
    """The time of attention with the device's plan over that with the host's, and the latter."""
    table, pages = shuffled_pages(lengths)
    copies = min(-(-ROTATION_BYTES // pool[:pages].nbytes), len(pool) // pages)
    caches = pool[: copies * pages].split(pages)
    query = normal(len(lengths), heads, ROW)
    scales = None if pool.dtype == torch.bfloat16 else torch.ones((), device="cuda")

    def step(place: str) -> Callable[[int], torch.Tensor]:
        attend = ours.planned(place, caches[0], table, lengths, heads, 1, "default")
        out = torch.empty_like(query[..., :LATENT])
        return lambda copy: attend(query, caches[copy], scales, SCALE, out)[0]

    device_us, host_us = graph_us([step("device"), step("host")], copies)
    return device_us / host_us, host_us


def time_plans(ragged_batches: int) -> None:
    groups = {
        "equal": [[rows] * items for items in (4, 32, 64, 256) for rows in (1024, 8192)],
        "ragged": [ragged(seed) for seed in range(ragged_batches)],
    }
    most = max(sum(rows // PAGE_TOKENS + 1 for rows in b) for g in groups.values() for b in g)
    for dtype, heads in KERNELS:
        pool = normal(most, PAGE_TOKENS, ROW, dtype=dtype)
        for name, batches in groups.items():
            ratios, host_us = zip(*(device_over_host(pool, b, heads) for b in batches), strict=True)
            print(
                f"device's plans over host's, {name}, {dtype}, {heads} heads: geomean "
                f"{statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}, "
                f"{sum(ratio > 1.03 for ratio in ratios)} of {len(ratios)} above 1.03\n   ",
                *(
                    f"{ratio:.3f} of {us:.1f} us,"
                    for ratio, us in zip(ratios, host_us, strict=True)
                ),
            )


def host_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(EAGER_CALLS):
        call()
    return (time.perf_counter() - start) / EAGER_CALLS * 1e6


def eager_calls(heads: int, tokens: int, peer: Any) -> dict[str, Callable[[], object]]:
    items, rows = 4, 256
    table, pages = shuffled_pages([rows] * items)
    lengths, cache = table.new_tensor([rows] * items), normal(pages, PAGE_TOKENS, ROW)
    q, k_cache = normal(items, tokens, heads, ROW), cache.unsqueeze(2)
    lists = torch.randint(pages * PAGE_TOKENS, (items, tokens, 128), device="cuda").int()
    plan = partial(mla_kernels.plan, cache, table, lengths, heads=heads, query_tokens=tokens)
    query = q.flatten(0, 1)
    parts = query[..., :LATENT].clone(), query[..., LATENT:].clone()

    def flash(module: Any, *tensors: torch.Tensor | None, **options: Any) -> Callable[[], object]:
        metadata = module.get_mla_metadata()
        return partial(module.flash_mla_with_kvcache, q, *tensors, LATENT, *metadata, **options)

    calls: dict[str, Callable[[], object]] = {
        "plan": plan,
        "attend": partial(mla_kernels.attend, query, cache, plan(), SCALE),
        "attend, two parts": partial(mla_kernels.attend, parts, cache, plan(), SCALE),
        "drop-in": flash(flash_mla, k_cache, table, lengths, causal=True),
        "drop-in, sparse": flash(flash_mla, k_cache, None, None, indices=lists),
    }
    if peer is not None:
        calls["FlashMLA"] = flash(peer, k_cache, table, lengths, causal=True)
    return calls


def time_eager_calls(wheel: Path | None) -> None:
    peer = None if wheel is None else FlashMla(wheel).interface
    calls = {
        f"{name}, {heads} heads x {tokens}": call
        for heads, tokens in ((16, 1), (128, 2))
        for name, call in eager_calls(heads, tokens, peer).items()
    }
    # In interleaved rounds, since a host's speed varies.
    rounds = [[host_us(call) for call in calls.values()] for _ in range(EAGER_ROUNDS)]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"host time of {name}: {statistics.median(times):.1f} us, at best {min(times):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["eager", "planning", "plans"], action="append")
    parser.add_argument("--ragged-batches", type=int, default=20)
    parser.add_argument("--vllm-wheel", type=Path, help="also times FlashMLA's eager call")
    options = parser.parse_args()
    torch.manual_seed(0)
    parts: dict[str, Callable[[], None]] = {
        "eager": partial(time_eager_calls, options.vllm_wheel),
        "planning": time_planning,
        "plans": partial(time_plans, options.ragged_batches),
    }
    for name in options.only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
