"""The notebook that a training loop writes in: it counts, seeds and saves the steps."""

import math
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from support import devices
from support.capture import captured
from support.errors import InputError
from support.files import locked, refuse_to_overwrite
from support.runs import FORMAT, Record, has_run, save_checkpoint, saved_at

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Losses = dict[str, Tensor]
Step = TypeVar("Step", bound=Callable[..., Losses])

# What a run writes once it is trained. They are stale as soon as it trains on.
SECOND_SCORINGS = ["results-oracle.json", "results-inception.json", "second-oracle.json"]
SCORES = ["results.json", *SECOND_SCORINGS, "downstream.json", "samples.npz"]
SCORES += ["edits.png", "training-edits.npz"]
LOG_EVERY = 100  # steps, unless --save-every gives another number
SAVE_AFTER = 30.0  # seconds. A GPU that saved every 100 steps would mostly wait for the disk.


class Notebook:
    def __init__(self, folder: Path, state: Record, model: nn.Module, capture: bool) -> None:
        self.folder, self.state, self.model, self.capture = folder, state, model, capture
        self.device = next(model.parameters()).device
        self.end = 0  # of the stages so far. state["step"] counts through all of them.
        self.optimisers: list[Optimizer] = []  # of this stage
        self.losses: list[Losses] = []
        self.token = ""
        self.saved_step, self.saved_time = state["step"], time.monotonic()

    def steps(self, stage: str, n: int, *optimisers: Optimizer) -> Iterator[int]:
        """A stage's steps from 0 to n - 1, or what a stopped run has left of them."""
        seed, save_every = (self.state["settings"][key] for key in ("seed", "save_every"))
        every = save_every or LOG_EVERY
        start, self.end, self.optimisers[:] = self.end, self.end + n, optimisers
        if start < self.state["step"] < self.end:
            for optimiser, saved in zip(optimisers, self.state["optimisers"], strict=False):
                restore(optimiser, saved["state"])
        for first in range(self.state["step"], self.end, every):
            began, last = time.perf_counter(), min(first + every, self.end)
            for step in range(first, last):
                devices.seed(hash((seed, step)), self.device)  # so a resumed run draws the same
                yield step - start
            losses = self.mean_losses()
            took = time.perf_counter() - began
            self.state |= {"step": last, "seconds": self.state["seconds"] + took}
            self.state["optimisers"] = [optimiser.state_dict() for optimiser in optimisers]
            row = {"stage": stage, "step": last, "seconds": self.state["seconds"]}
            self.state["log"].append(row | losses)
            if save_every or last == self.end or time.monotonic() - self.saved_time >= SAVE_AFTER:
                self.save()
            shown = "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
            left = f"{(self.end - last) * took / (last - first):.0f} s left in this stage"
            print(f"stage {stage} {last - start}/{n}  {shown}  {left}", flush=True)

    def log(self, losses: Losses) -> None:
        """They stay on the device until the log's next row, so a GPU never waits for them."""
        self.losses.append({name: loss.detach() for name, loss in losses.items()})

    def compiled(self, step: Step) -> Step:
        """The same function. On CUDA it runs as one graph."""
        return captured(step, self.device, self.optimisers) if self.capture else step

    def mean_losses(self) -> dict[str, float]:
        """Those since the log's last row. Training stops here if it has gone astray."""
        steps, self.losses = self.losses, []
        means = {name: float(sum(step[name] for step in steps)) / len(steps) for name in steps[0]}
        weights = self.model.state_dict().values()  # a last step can spoil them and no loss
        if not math.isfinite(sum(means.values()) + sum(w.sum() for w in weights)):
            raise InputError(
                f"the loss became non-finite after step {self.saved_step}, whose checkpoint is "
                "kept. Start a run with another --seed, or with lower rates."
            )
        return means

    @contextmanager
    def own_folder(self) -> Iterator[None]:
        folder = self.folder
        if not has_run(folder):
            refuse_to_overwrite(folder, [*SCORES, "log.jsonl", "grid.png", "lock"])
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / "lock", wait=False):
            if saved_at(folder) != self.state.get("saved_at"):  # it was read before it was locked
                raise InputError(f"another process has used {folder}. Repeat the command.")
            self.drop([".*.[0-9]*.tmp"])  # what a killed process was writing
            if not has_run(folder):
                self.save()
            try:
                yield
            except KeyboardInterrupt:
                raise KeyboardInterrupt("The same command resumes the run.") from None

    def claim(self) -> None:
        """Where files cannot be locked, the last job to start takes over, and any other stops."""
        owner = self.folder / ".owner"
        if not self.token:
            self.token = secrets.token_hex(8)
            owner.write_text(self.token)
        if owner.read_text() != self.token:
            raise InputError(f"another process has taken {self.folder} over. Change --out.")

    def drop(self, patterns: list[str]) -> None:
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                path.unlink()

    def save(self) -> None:
        self.claim()
        if (was := self.state["format"]) < FORMAT:
            shutil.copy(self.folder / "checkpoint.pt", self.folder / f"checkpoint-format{was}.pt")
        self.drop([*SCORES, ".drawn-*"])
        kept = ("settings", "code", "stage1_code", "layout", "step", "seconds", "log", "optimisers")
        self.state = {"format": FORMAT} | {key: self.state.get(key) for key in kept}
        save_checkpoint(self.folder, self.state | {"weights": self.model.state_dict()})
        self.saved_step, self.saved_time = self.state["step"], time.monotonic()


def restore(optimiser: Optimizer, saved: dict[int, Any]) -> None:
    """Its options suit this device, which may be another, and so must its moments' strides."""
    optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})
    for weight, state in optimiser.state.items():
        for name in "exp_avg", "exp_avg_sq":  # fused Adam walks them in the weight's order
            state[name] = torch.empty_like(weight).copy_(state[name])
