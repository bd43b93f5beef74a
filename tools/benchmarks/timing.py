"""A stopwatch that is fair to both sides of a comparison."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":  # its kernels run on after the call that started them
            torch.accelerator.synchronize()
        return time.perf_counter()

    began = now()
    work()
    return now() - began


def peak_mib(device: torch.device) -> float | None:
    """The most memory that this process has held there, where the system says."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**20
    per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib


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
