"""The notebook that a training loop writes in: it counts, seeds and saves the steps."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from data import InputError
from records.capture import Losses
from records.formats import Checkpoint, save_checkpoint

Step = TypeVar("Step", bound=Callable[..., Losses])


class Notebook:
    def __init__(self, folder: Path, state: Checkpoint, model: nn.Module, s: Any) -> None:
        self.folder, self.state, self.model, self.s = folder, state, model, s
        self.device = next(model.parameters()).device
        self.end = 0  # of the stages so far. state["step"] counts through all of them.
        self.losses: list[Losses] = []

    def steps(self, stage: str, n: int, *optimisers: Optimizer) -> Iterator[int]:
        """A stage's steps from 0 to n - 1, or what a stopped run has left of them."""
        start, self.end = self.end, self.end + n
        if start < self.state["step"] < self.end:
            for optimiser, saved in zip(optimisers, self.state["optimisers"], strict=True):
                here = optimiser.state_dict()  # its options suit this device, which may be another
                optimiser.load_state_dict(here | {"state": saved["state"]})
        if not (self.folder / "checkpoint.pt").exists():
            self.save()
        for first in range(self.state["step"], self.end, self.s.save_every):
            began, last = time.perf_counter(), min(first + self.s.save_every, self.end)
            for step in range(first, last):
                torch.manual_seed(hash((self.s.seed, step)))  # so a resumed run draws the same
                yield step - start
            losses = self.mean_losses()
            took = time.perf_counter() - began
            self.state |= {"step": last, "seconds": self.state["seconds"] + took}
            self.state["optimisers"] = [optimiser.state_dict() for optimiser in optimisers]
            row = {"stage": stage, "step": last, "seconds": self.state["seconds"]}
            self.state["log"].append(row | losses)
            self.save()
            shown = "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
            left = f"{(self.end - last) * took / (last - first):.0f} s left in this stage"
            print(f"stage {stage} {last - start}/{n}  {shown}  {left}", flush=True)

    def log(self, losses: Losses) -> None:
        """They stay on the device until the next checkpoint, so a GPU never waits for them."""
        self.losses.append({name: loss.detach() for name, loss in losses.items()})

    def compiled(self, step: Step) -> Step:
        """A step function, as --compile runs it."""
        return step

    def mean_losses(self) -> dict[str, float]:
        """Those since the last checkpoint. Training stops here if it has gone astray."""
        steps, self.losses = self.losses, []
        means = {name: float(sum(step[name] for step in steps)) / len(steps) for name in steps[0]}
        weights = self.model.state_dict().values()  # a last step can spoil them and no loss
        if not math.isfinite(sum(means.values()) + sum(w.sum() for w in weights)):
            raise InputError(
                f"the loss became non-finite after step {self.state['step']}, whose checkpoint is "
                "kept. Start a run with another --seed, or with lower rates through --set."
            )
        return means

    def save(self) -> None:
        save_checkpoint(self.folder, self.state | {"weights": self.model.state_dict()})
