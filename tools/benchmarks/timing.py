"""A stopwatch that is fair to both sides of a comparison."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":  # its kernels run on after the call that started them
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began = now()
    work()
    return now() - began


def in_turns(
    works: Sequence[Callable[[], object]], device: torch.device, rounds: int = 5
) -> list[float]:
    """Each one's median time. They take turns, so a busy spell slows them all alike."""
    times = [[seconds(work, device) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def show(what: str, theirs: float, ours: float, unit: str = "s") -> None:
    print(f"{what:52}{theirs:10.4g} {unit:4}{ours:10.4g} {unit:4}{theirs / ours:8.2f}x", flush=True)


def not_measured(what: str, why: str) -> None:
    print(f"{what:52}not measured: {why}", flush=True)
