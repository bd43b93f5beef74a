"""What a training loop writes in: a Run counts and seeds its steps, and a Notebook saves them."""

import math
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support import devices, files
from support.capture import captured
from support.errors import InputError
from support.runs import FORMAT, Record, has_run, save_checkpoint, saved_at

import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer

Losses = dict[str, Tensor]

LOG_EVERY = 100  # steps, unless --save-every gives another number
SAVE_AFTER = 30.0  # seconds. A GPU that saved every 100 steps would mostly wait for the disk.
PICTURE_SHARE = 0.02  # of the training time, at most, goes into refreshing grid.png
KEPT = "settings script code stage1_code resumed_by layout step seconds log optimisers"


class Run:
    """It keeps no files, and always trains. `state["log"]` has the mean losses so far."""

    model: Any
    capture, line_end = False, "\r"

    def __init__(self, model: nn.Module, s: Any) -> None:
        devices.require_usual_modes(to_train=True)
        self.model, self.s, self.device = model, s, next(model.parameters()).device
        devices.place(model.train().requires_grad_(), self.device)  # it may have been frozen
        self.state: Record = {"step": 0, "seconds": 0.0, "log": [], "optimisers": []}
        self.end = 0  # of the stages so far. state["step"] counts through all of them.
        self.optimisers: list[Optimizer] = []  # of this stage
        self.losses: list[Losses] = []

    def steps(self, stage: str, n: int, *optimisers: Optimizer) -> Iterator[int]:
        """A stage's steps from 0 to n - 1, or what a stopped run has left of them."""
        start, self.end, self.optimisers[:] = self.end, self.end + n, optimisers
        if start < self.state["step"] < self.end:
            for optimiser, saved in zip(optimisers, self.state["optimisers"], strict=False):
                restore(optimiser, saved["state"])
        first, before = self.state["step"] - start, self.state["seconds"]
        for i in range(first, n):
            began = time.perf_counter()
            devices.seed(
                hash((self.s.seed, start + i)), self.device
            )  # a resumed run draws the same
            yield i
            is_row = (i + 1) % (self.s.save_every or LOG_EVERY) == 0 or i + 1 == n
            losses = self.mean_losses() if is_row else {}
            self.state["step"] += 1
            self.state["seconds"] += time.perf_counter() - began
            if is_row:
                row = {key: self.state[key] for key in ("step", "seconds")}
                self.state["log"].append({"stage": stage} | row | losses)
                left = (n - i - 1) * (row["seconds"] - before) / (i + 1 - first)
                shown = "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
                line = f"stage {stage} {i + 1}/{n}  {shown}  {left:3.0f} s left in this stage"
                print(line, end=self.line_end if i + 1 < n else "\n", flush=True)
            self.after_step(is_row)

    def after_step(self, is_row: bool) -> None:
        pass

    def log(self, losses: Losses) -> None:
        """They stay on the device until the log's next row, so a GPU never waits for them."""
        self.losses.append({name: loss.detach() for name, loss in losses.items()})

    def compiled[Step: Callable[..., Losses]](self, step: Step) -> Step:
        """The same function. With a command on CUDA, it runs as one graph."""
        return captured(step, self.device, self.optimisers) if self.capture else step

    def mean_losses(self) -> dict[str, float]:
        """Those since the log's last row."""
        steps, self.losses = self.losses or [{}], []
        means = {name: float(sum(step[name] for step in steps)) / len(steps) for name in steps[0]}
        self.require_finite(sum(means.values()))
        return means

    def require_finite(self, loss: float = 0.0) -> None:
        weights = self.model.state_dict().values()  # a last step can spoil them and no loss
        if not math.isfinite(loss + sum(w.sum() for w in weights)):
            raise InputError(
                f"the loss became non-finite by step {self.state['step'] + 1}. Any earlier "
                "checkpoint is kept. Start a run with another --seed, or with lower rates."
            )


class Notebook(Run):
    """A run in a folder: it saves as it goes, and at the end of a step if it is told to stop."""

    line_end = "\n"

    def __init__(
        self,
        model: nn.Module,
        s: Any,
        folder: Path,
        state: Record,
        picture: Callable[[], Image.Image],
        capture: bool,
    ) -> None:
        super().__init__(model, s)
        self.folder, self.state, self.picture, self.capture = folder, state, picture, capture
        self.token, self.is_stopping = "", False
        self.saved_time, self.next_picture = time.monotonic(), 0.0

    def after_step(self, is_row: bool) -> None:
        is_late = time.monotonic() - self.saved_time >= SAVE_AFTER
        is_due = is_row if self.s.save_every else is_late or self.state["step"] == self.end
        if is_due or self.is_stopping:
            self.require_finite()
            self.state["optimisers"] = [optimiser.state_dict() for optimiser in self.optimisers]
            self.save()
        if self.is_stopping:
            raise KeyboardInterrupt
        if is_due and (began := time.perf_counter()) >= self.next_picture:
            self.save_grid()
            self.next_picture = began + (time.perf_counter() - began) / PICTURE_SHARE

    @contextmanager
    def stopping_between_steps(self) -> Iterator[None]:
        """For Ctrl-C, and the SIGTERM that Slurm sends. A second Ctrl-C stops at once."""

        def note(number: int, frame: object) -> None:
            if self.is_stopping and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.is_stopping = True

        is_main = threading.current_thread() is threading.main_thread()  # only it gets signals
        before = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.is_stopping:
            raise KeyboardInterrupt

    @contextmanager
    def own_folder(self, names: list[str]) -> Iterator[None]:
        """`names` are the files that a run writes, which a new folder must not hold."""
        folder = self.folder
        if not has_run(folder):
            files.refuse_to_overwrite(folder, [*names, "log.jsonl", "grid.png", "lock"])
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked(folder / "lock", wait=False):
            if saved_at(folder) != self.state.get("saved_at"):  # it was read before it was locked
                raise InputError(f"another process has used {folder}. Repeat the command.")
            self.drop(".*.[0-9]*.tmp")  # what a killed process was writing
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

    def drop(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()

    def save(self) -> None:
        self.claim()
        if (was := self.state["format"]) < FORMAT and has_run(self.folder):
            shutil.copy(self.folder / "checkpoint.pt", self.folder / f"checkpoint-format{was}.pt")
        self.drop(".drawn-*")
        self.state = {"format": FORMAT} | {key: self.state.get(key) for key in KEPT.split()}
        save_checkpoint(self.folder, self.state | {"weights": self.model.state_dict()})
        self.saved_time = time.monotonic()

    def save_grid(self) -> None:
        with devices.evaluating(self.model):
            grid = self.picture()
        try:
            files.save_picture(self.folder / "grid.png", grid)
        except OSError as error:  # as when a viewer on Windows holds it open
            print(f"warning: {error}", file=sys.stderr)


def restore(optimiser: Optimizer, saved: dict[int, Any]) -> None:
    """Its options suit this device, which may be another, and so must its moments' strides."""
    optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})
    for weight, state in optimiser.state.items():
        for name in "exp_avg", "exp_avg_sq":  # fused Adam walks them in the weight's order
            if name in state:
                state[name] = torch.empty_like(weight).copy_(state[name])
