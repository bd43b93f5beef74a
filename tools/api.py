"""proregen.train and proregen.load: a thin layer over the scripts, which raises and never exits."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

import baselines
import data
import metrics
from beyond import edit, edit_files, variants
from data import InputError, Labels, Layout, Split
from records.formats import located
from records.results import COMMAND
from records.run import place
from tools import models


@contextmanager
def callers_random_state() -> Iterator[None]:
    mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        if mps is not None:
            torch.mps.set_rng_state(mps)


@contextmanager
def raising() -> Iterator[None]:
    """For reading flags: argparse's exit becomes an InputError with its message."""
    try:
        with redirect_stderr(io.StringIO()) as printed:
            yield
    except SystemExit:
        raise InputError(printed.getvalue().rpartition("error: ")[2].strip()) from None


def to_argv(flags: dict[str, Any], switches: set[str]) -> list[str]:
    """`switches` are the settings that --set takes and that have no flag with a value."""
    argv = []
    for key, value in flags.items():
        flag = "--" + key.replace("_", "-")
        if value is None:
            continue
        if key == "set" and isinstance(value, dict):
            argv += [f"--set={name}={setting}" for name, setting in value.items()]
        elif key in switches:
            argv.append(f"--set={key}={value}")
        elif isinstance(value, bool):
            argv += [flag] if value else []
        elif key == "attributes" and not isinstance(value, str):
            argv += [
                flag,
                *(f" {name}" for name in value),
            ]  # the space keeps "-a" from being a flag
        elif isinstance(value, list | tuple):
            argv += [f"{flag}={word}" for word in value]
        else:
            argv.append(f"{flag}={value}")
    return argv


def train(script: str, **flags: Any) -> "Run":
    """Train or resume: "vae", "gan", "ddpm", "edit" or "baselines", with its flags as keywords."""
    if script not in (*models.SCRIPTS, "baselines"):
        raise InputError(
            f"there is no script {script!r}. Choose from: {', '.join(models.SCRIPTS)}, baselines."
        )
    if "sample" in flags:
        raise InputError("train does not sample. Use proregen.load(run).sample().")
    kinds = [module.Settings for module in models.SCRIPTS.values()]
    settings = {field.name for kind in kinds for field in fields(kind)}
    argv = to_argv(flags, settings - {"method", "model", "attributes", "ignore"})
    module = models.SCRIPTS.get(script, baselines)
    with raising():
        command = module.read(argv) if module in (edit, baselines) else variants.read(script, argv)
    words = ["-m", "beyond.edit"] if module is edit else [f"{script}.py"]
    token = COMMAND.set([*words, *argv])
    try:
        with callers_random_state(), torch.enable_grad():
            module.main(argv)
    finally:
        COMMAND.reset(token)
    return Run(command.folder, command.device, command.data_dir)


def load(
    run: str | os.PathLike, device: str = "auto", data_dir: str | os.PathLike | None = None
) -> "Run":
    """A finished run of any family, baseline or the editor."""
    try:
        found = metrics.parse_device(str(device))
    except Exception as error:  # argparse's type
        raise InputError(str(error)) from None
    return Run(located(Path(run).expanduser()), found, Path(data_dir or data.default_data_dir()))


class Run:
    """Images go in and out as uint8 tensors, N × C × H × W. Attribute values are their names."""

    def __init__(self, folder: Path, device: torch.device, data_dir: Path) -> None:
        self.folder, self.device, self.data_dir = folder.resolve(), device, data_dir
        state = metrics.load_checkpoint(folder)
        self.settings, self.layout = (
            models.settings_of(state["settings"]),
            Layout(**state["layout"]),
        )
        if state["step"] < self.settings.steps1 + self.settings.steps2:
            raise InputError(f"{folder} has not finished training. Resume that run first.")
        with callers_random_state():
            self.model, _ = models.build(self.layout, self.settings)
        place(self.model.eval(), device, state["weights"])

    def __repr__(self) -> str:
        return f"proregen.load({str(self.folder)!r})"

    @cached_property
    def results(self) -> metrics.Scores:
        return metrics.load_results(self.folder)

    @cached_property
    def dataset(self) -> data.Dataset:
        return metrics.dataset_of(self.folder, self.results, self.data_dir)

    def sample(self, x1: object = None, x2: object = None, n: int = 100, seed: int = 0) -> Tensor:
        """An attribute that is left out takes each value in turn."""
        return self.draw(self.labels(x1, x2, n), seed).images

    def edit(self, images: Any, x1: object, x2: object, seed: int = 0) -> Tensor:
        """Images that show x1 with its usual x2, changed to have this one."""
        if self.settings.model != "edit":
            raise InputError(f'{self.folder} draws, and cannot edit. Use proregen.train("edit").')
        images, channels = torch.as_tensor(images).cpu(), self.layout.channels
        if images.dtype != torch.uint8 or images.dim() != 4 or images.shape[1] != channels:
            raise InputError(
                f"give uint8 images of N × {channels} × H × W, "
                f"not {images.dtype} of {tuple(images.shape)}."
            )
        if x1 is None or x2 is None:
            raise InputError("name x1, what the images show, and x2, what they are to get.")
        asked = self.labels(x1, x2, len(images))
        with callers_random_state():
            change = partial(edit_files.at_any_size, self.model)
            return edit_files.edited(change, images, asked, seed, self.device).images

    def balanced(self, seed: int = 0) -> TensorDataset:
        """(image, x1, x2): the real training images, and as many drawn as even the pairs out."""
        train = self.dataset.train
        have = tuple(self.layout.counts(train).flatten().tolist())
        if len(set(have)) > 1:
            train = train.join(self.draw(data.balance(replace(self.layout, have=have)), seed))
        return TensorDataset(train.images, train.x1, train.x2)

    def labels(self, x1: object, x2: object, n: int) -> Labels:
        if not 0 < n <= data.MAX_SAMPLES:
            raise InputError(f"ask for 1 to {data.MAX_SAMPLES:,} images, not {n}.")
        first, second = (None if value is None else str(value) for value in (x1, x2))
        return data.request(self.layout, first, second, n)

    def draw(self, asked: Labels, seed: int) -> Split:
        with callers_random_state():
            if self.settings.model != "edit":
                return metrics.generate(self.model.sample, asked, seed, self.device)
            train = self.dataset.train
            sources = train.images[edit_files.sources_for(asked, train, self.layout, seed)]
            return edit_files.edited(self.model.edit, sources, asked, seed, self.device)
