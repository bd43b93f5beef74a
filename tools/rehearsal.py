"""A Run that takes a script's own training through a few timed steps, and keeps no files."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from data import Layout, Split
from support import devices
from support.notebook import Run
from tools import scripts

import torch
from torch.optim import Optimizer

SHAPES = {  # values of each attribute, channels, pixels and Layout.n_extra
    "cmnist": (10, 3, 28, 0),
    "mnistcorr": (2, 1, 28, 4),
    "ccifar": (5, 3, 32, 0),
    "celeba": (2, 3, 64, 0),
}


def made_up(dataset: str, size: int | None = None) -> tuple[Layout, Split]:
    """An image of noise for each pair, in a dataset's shape, so that nothing is downloaded."""
    n, channels, usual_size, n_extra = SHAPES[dataset]
    size = size or usual_size
    names, rng = tuple(map(str, range(n))), torch.Generator().manual_seed(0)
    layout = Layout(("x1", "x2"), names, names, tuple(range(n)), channels, size, n_extra)
    images = torch.randint(256, (n * n, channels, size, size), dtype=torch.uint8, generator=rng)
    return layout, layout.every_pair(1).showing(images)


def now(device: torch.device) -> float:
    if device.type in ("cuda", "mps"):  # kernels run on after the call that starts them
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    began = now(device)
    work()
    return now(device) - began


class Rehearsal(Run):
    """It takes n steps of each stage, after some that warm up and are not timed."""

    def __init__(
        self, device: torch.device | str, n: int, warm_up: int = 0, capture: bool = False
    ) -> None:
        self.device, self.n, self.warm_up, self.capture = torch.device(device), n, warm_up, capture
        self.losses, self.optimisers = [], []
        self.is_fused = self.device.type != "meta"  # which has no fused kernel
        self.seconds: dict[str, float] = {}  # of one step, in each stage
        self.parameters: dict[str, int] = {}  # that each stage trains

    def steps(self, stage: str, n: int, *optimisers: Optimizer) -> Iterator[int]:
        if n == 0:
            return
        self.optimisers[:] = optimisers
        groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        for group in groups:
            group["fused"] = self.is_fused or None
        self.parameters[stage] = sum(w.numel() for group in groups for w in group["params"])
        yield from range(self.warm_up)
        began = now(self.device)
        for i in range(self.warm_up, self.warm_up + self.n):
            devices.seed(i, self.device)
            yield i
        self.seconds[stage] = (now(self.device) - began) / self.n

    def rehearse(self, layout: Layout, images: Split, s: Any) -> Any:
        """Take a new model through this run, and return it."""
        script: Any = scripts.of_settings(asdict(s))
        model = script.model(layout, s, {}, self.device)
        with devices.at_full_speed(self.device):
            script.train(model, images, s, self)
        return model
