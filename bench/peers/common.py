"""Timing and HiF8 emulation shared by the PyTorch peers."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def median_ms(fn: Callable[[], object], device: str = "cuda", warmup: int = 10, repeats: int = 40) -> float:
    """The median time from the end of one call's work to the end of the next, with no pause between them."""
    for _ in range(warmup):
        fn()
    if device == "cpu":
        stamps = [time.perf_counter()]
        for _ in range(repeats):
            fn()
            stamps.append(time.perf_counter())
        return 1e3 * statistics.median(b - a for a, b in zip(stamps, stamps[1:], strict=False))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        fn()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False))


def fresh_ms(make: Callable[[], Any], fn: Callable[[Any], object], warmup: int = 10, repeats: int = 40) -> float:
    """The median wall time of fn(make()) on an idle device, until its work is done. make is not timed."""

    def once() -> float:
        made = make()
        torch.cuda.synchronize()
        start = time.perf_counter()
        fn(made)
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    return statistics.median([once() for _ in range(warmup + repeats)][warmup:])


def round_hif8(x: torch.Tensor) -> torch.Tensor:
    """Nearest HiF8 value, ties away from zero, saturating; integer ops so that Inductor fuses it."""
    magnitude = x.float().abs().clamp(max=32768.0)
    bits = magnitude.view(torch.int32)
    distance = ((bits >> 23) - 127).abs()
    coarse = torch.where(distance <= 15, 1 << 21, 1 << 22)
    half = torch.where(distance <= 3, 1 << 19, torch.where(distance <= 7, 1 << 20, coarse)).to(torch.int32)
    rounded = ((bits + half) & -(half * 2)).view(torch.float32).clamp(min=2.0**-22)
    return torch.copysign(torch.where(magnitude < 2.0**-23, 0.0, rounded), x).to(x.dtype)
