"""A run's folder from start to end: locked, resumed, pictured as it trains, scored and sampled."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

import data
from data import Dataset, InputError, Layout, Split
from imagesets.asking import wanted
from imagesets.files import locked, refuse_to_overwrite
from records.capture import captured
from records.command import Command
from records.devices import at_full_speed
from records.formats import FORMAT, Checkpoint, load_checkpoint, load_results
from records.grid import save_grid
from records.notebook import Notebook, Step
from records.results import evaluate, recorded_verdict
from scoring.judge import Classifier, Judge
from scoring.samples import draw_cells, generate
from scoring.tables import table

FILES = (
    "log.jsonl",
    "grid.png",
    "samples.npz",
    "results.json",
    "downstream.json",
    "edits.png",
    "training-edits.npz",
)
PICTURE_SHARE = 0.02  # of the training time, at most, goes into refreshing grid.png


def place(model: Any, device: torch.device, weights: Checkpoint) -> None:
    """Move a model to its device, and give it those of its weights that are stored."""
    # Channels last is faster on a CPU. On CUDA, GroupNorm would copy it to and fro.
    is_cpu = device.type == "cpu"
    model.to(device, memory_format=torch.channels_last if is_cpu else torch.preserve_format)
    if weights:
        model.load_state_dict(model.state_dict() | weights)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Afterwards what was frozen is still frozen, and the rest trains."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.compiler.set_stance("force_eager"):  # other batch sizes are not worth compiling
        yield
    for module, mode in modes.items():
        module.training = mode


def compile_backbone(model: nn.Module) -> None:
    """Its outermost networks, in place, so that the weights keep their names."""
    for part in model.children():
        if type(part).forward is nn.Module.forward:  # it only holds networks
            compile_backbone(part)
        else:
            part.compile(mode="default")  # its own CUDA graphs would overwrite what a step holds


class Run(Notebook):
    """Use it in a `with` block. All that it asks of the model is model.sample(labels)."""

    model: Any

    def __init__(self, command: Command, dataset: Dataset, model: nn.Module) -> None:
        state: Checkpoint = {"weights": {}, "step": 0, "seconds": 0.0, "log": []}
        state |= command.start or {"layout": asdict(dataset.layout)}
        if Layout(**state["layout"]) != dataset.layout:
            since = command.stage1 or command.folder
            raise InputError(f"the images or labels have changed since {since}. Restore them.")
        state |= {"format": FORMAT, "settings": asdict(command.settings)}
        if command.stage1:
            state["stage1"] = str(command.stage1)
        place(model, command.device, state["weights"])
        super().__init__(command.folder, state, model, command.settings)
        self.command, self.dataset, self.next_picture = command, dataset, 0.0

    def __enter__(self) -> "Run":
        command, folder, s = self.command, self.folder, self.s
        if not (folder / "checkpoint.pt").exists():
            refuse_to_overwrite(folder, [*FILES, "lock"])
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            is_locked = stack.enter_context(locked(folder / "lock", wait=False))
            self.check_that_nobody_came_first()
            is_trained = self.state["step"] >= s.steps1 + s.steps2
            self.is_finished = is_trained and (folder / "results.json").exists()
            if not self.is_finished:
                if not is_locked:
                    print(
                        f"warning: {folder} cannot be locked. Run one job in it.", file=sys.stderr
                    )
                self.judge = Judge(
                    self.dataset, command.data_dir, self.device, s.features, s.preset
                )
                print(
                    f"Training {folder} on {self.device} from step {self.state['step']}", flush=True
                )
            if command.compile and self.device.type == "cpu":
                compile_backbone(self.model.mjr)
            stack.enter_context(at_full_speed(self.device))
            self.lock = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self.lock.close()
        if kind is KeyboardInterrupt:
            raise KeyboardInterrupt("The same command resumes the run.") from None

    def compiled(self, step: Step) -> Step:
        is_captured = self.command.compile and self.device.type == "cuda"
        return captured(step, self.device) if is_captured else step

    def check_that_nobody_came_first(self) -> None:
        """The command was read before the lock was taken."""
        if (self.folder / "checkpoint.pt").exists():
            now, then = load_checkpoint(self.folder), self.command.start or {}
            if (now["step"], now["settings"]) != (then.get("step"), then.get("settings")):
                raise InputError(
                    f"another process has used {self.folder}. Repeat the command, or change --out."
                )

    def save(self) -> None:
        # The scores of a run that is carried on are no longer its own.
        if (self.folder / "results.json").exists():
            for name in "results-oracle", "results-inception", "downstream", "results":
                (self.folder / f"{name}.json").unlink(missing_ok=True)
        super().save()
        if self.state["log"] and (began := time.perf_counter()) >= self.next_picture:
            with evaluating(self.model):
                cells = draw_cells(self.model.sample, self.dataset, self.s.seed, self.device)
            save_grid(self.folder / "grid.png", cells, self.dataset.layout)
            self.next_picture = began + (time.perf_counter() - began) / PICTURE_SHARE

    def score(self, classify: Classifier | None = None, samples: Split | None = None) -> None:
        """Finish the run, and print its scores. A causal baseline has classifiers to score too."""
        if not self.is_finished:
            settings, seconds = asdict(self.s), self.state["seconds"]
            with evaluating(self.model):
                evaluate(
                    self.model.sample, self.judge, self.folder, settings, seconds, classify, samples
                )
        print(f"{self.folder} is finished\n{table(load_results(self.folder))}")
        if (self.folder / "downstream.json").exists():
            print(recorded_verdict(self.folder))


def write_samples(command: Command, model: Any) -> None:
    """--sample: draw from a stored run, into a folder of images."""
    assert command.sample and command.start
    asked, layout = command.sample, command.layout
    labels = wanted(layout, asked.x1, asked.x2, asked.n, asked.balance)
    out = data.empty_folder(asked.out)
    place(model.eval(), command.device, command.start["weights"])
    data.save_folder(out, generate(model.sample, labels, asked.seed, command.device), layout)
    print(f"Wrote {len(labels)} images and metadata.jsonl in {out}")
    if asked.balance:
        print(recorded_verdict(command.folder))
