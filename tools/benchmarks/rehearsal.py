"""Notebooks that take a script's own training function through a few steps, and keep no files."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

import data
import metrics
from data import Layout, Split
from records.capture import captured
from records.devices import at_full_speed
from records.notebook import Losses, Step
from records.run import place
from tools import models

SHAPES = {  # values of each attribute, channels, pixels and Layout.n_extra
    "cmnist": (10, 3, 28, 0),
    "mnistcorr": (2, 1, 28, 4),
    "ccifar": (5, 3, 32, 0),
    "celeba": (2, 3, 64, 0),
}


def made_up(dataset: str) -> tuple[Layout, Split]:
    """An image of noise for each pair, in a dataset's shape, so that nothing is downloaded."""
    n, channels, size, n_extra = SHAPES[dataset]
    names, rng = tuple(map(str, range(n))), torch.Generator().manual_seed(0)
    layout = Layout(("x1", "x2"), names, names, tuple(range(n)), channels, size, n_extra)
    images = torch.randint(256, (n * n, channels, size, size), dtype=torch.uint8, generator=rng)
    return layout, Split(**vars(data.asking_for(layout, torch.arange(n * n))), images=images)


class Rehearsal(metrics.Notebook):
    """It takes n steps of each stage, after some that warm up and are not timed."""

    def __init__(
        self, device: torch.device | str, n: int, warm_up: int = 0, capture: bool = False
    ) -> None:
        self.capture = capture
        self.device, self.n, self.warm_up = torch.device(device), n, warm_up
        self.losses = []
        self.seconds: dict[str, float] = {}  # of one step, in each stage
        self.lengths: dict[str, int] = {}  # of each stage in a real run
        self.parameters: dict[str, int] = {}  # that each stage trains

    def steps(self, stage: str, n: int, *optimisers: Optimizer) -> Iterator[int]:
        if n == 0:
            return
        groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        for group in groups:
            group["fused"] = self.is_fused()
        self.lengths[stage] = n
        self.parameters[stage] = sum(w.numel() for group in groups for w in group["params"])
        yield from range(self.warm_up)
        began = self.now()
        for i in range(self.warm_up, self.warm_up + self.n):
            torch.manual_seed(i)
            yield i
        self.seconds[stage] = (self.now() - began) / self.n

    def compiled(self, step: Step) -> Step:
        return captured(step, self.device) if self.capture else step

    def is_fused(self) -> bool:
        return self.device.type != "meta"  # which has no fused kernel

    def now(self) -> float:
        if self.device.type in ("cuda", "mps"):  # kernels run on after the call that starts them
            torch.accelerator.synchronize()
        return time.perf_counter()


class PlainLoop(Rehearsal):
    """The same steps, with batches from a DataLoader, Adam as it comes, and each loss read back."""

    def __init__(self, device: torch.device, n: int, warm_up: int, images: Split) -> None:
        super().__init__(device, n, warm_up)
        self.images = torch.utils.data.TensorDataset(*vars(images).values())
        self.loaders: dict[int, Iterator[Split]] = {}

    def is_fused(self) -> Any:
        return None

    def batches(self, size: int) -> Iterator[Split]:
        while True:
            for columns in torch.utils.data.DataLoader(self.images, size, True, drop_last=True):
                yield Split(*columns).to(self.device)

    def compiled(self, step: Step) -> Any:
        def plain(model: Any, batch: Split, *rest: Any) -> Losses:
            loader = self.loaders.setdefault(len(batch), self.batches(len(batch)))
            return step(model, next(loader), *rest)

        return plain

    def log(self, losses: Losses) -> None:
        for loss in losses.values():
            loss.item()


def rehearse(layout: Layout, images: Split, s: Any, run: Rehearsal) -> Any:
    """Take a new model through the notebook, and return it."""
    model, train = models.build(layout, s)
    if isinstance(run, PlainLoop):
        model.to(run.device)
    else:
        place(model, run.device, {})
    with nullcontext() if isinstance(run, PlainLoop) else at_full_speed(run.device):
        train(images, run)
    return model
