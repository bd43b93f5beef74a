"""Notebooks that take a script's own training function through a few steps, and keep no files."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

import metrics
from data import Layout, Split
from records.notebook import Losses, Step
from records.run import place
from tools import models


class Rehearsal(metrics.Notebook):
    """It takes n steps of each stage, after some that warm up and are not timed."""

    def __init__(self, device: torch.device | str, n: int, warm_up: int = 0) -> None:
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
    train(images, run)
    return model
