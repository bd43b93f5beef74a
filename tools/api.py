"""proregen.train and proregen.load: a thin layer over the scripts, which raises and never exits."""

import os
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import data
import metrics
from beyond import edit_files, verdict
from data import Labels, Layout, Split
from support import asking, commands, devices, files, flags, pictures, runs
from support.errors import InputError
from support.own.folder import MAX_MEMORY
from support.settings import default_data_dir
from tools import scripts

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

MOST_IMAGES = MAX_MEMORY // (3 * 32**2)


@contextmanager
def callers_random_state(device: torch.device) -> Iterator[None]:
    """That of the CPU and of this device. Another card may not even work."""
    with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        yield


def item_of(row: Any, attributes: tuple[str, str]) -> tuple[Image.Image, dict[str, str]]:
    """A row is (image, x1, x2), or a dict with `image` and the attributes, as Hugging Face's."""
    y, *x = (row[key] for key in ("image", *attributes)) if isinstance(row, Mapping) else row
    y, *x = (part.numpy(force=True) if isinstance(part, Tensor) else part for part in (y, *x))
    image = y if isinstance(y, Image.Image) else pictures.from_array(np.asarray(y))
    labels = (str(np.asarray(value).astype(str).item()) for value in x)
    return pictures.as_shown(image, None), dict(zip(attributes, labels, strict=True))


def items_of(dataset: Any, attributes: tuple[str, str]) -> Iterator[tuple]:
    """Exactly len(dataset) of them, since a __getitem__ may well go on past that."""
    if isinstance(dataset, tuple):
        if len(set(map(len, dataset))) > 1:
            raise InputError("dataset has columns of different lengths. Give one label an image.")
        dataset = list(zip(*dataset, strict=True))
    elif isinstance(dataset, IterableDataset):
        dataset = list(islice(dataset, MOST_IMAGES + 1))
    if not isinstance(dataset, Sized) or not 0 < len(dataset) <= MOST_IMAGES:
        raise InputError(f"dataset needs a length, from 1 to {MOST_IMAGES:,}.")
    torch.default_generator.manual_seed(0)  # so that a random transform gives the same again
    for i in range(len(dataset)):
        try:
            yield item_of(dataset[i], attributes)  # type: ignore[index]
        except Exception as error:  # of the user's own code too
            wanted = f"(image, x1, x2), or a dict of image, {' and '.join(attributes)}"
            raise InputError(f"dataset[{i}] must give {wanted}: {error!r}") from error


def stored(dataset: Any, attributes: tuple[str, str], home: Path) -> Path:
    """Images in memory become a folder. So they are read as files are, and their run can resume."""
    first, again = (list(islice(items_of(dataset, attributes), 30)) for _ in range(2))
    if first != again:
        raise InputError("the dataset's images differ at each reading. Take its augmentation out.")
    home.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=home) as scratch:
        (new := Path(scratch, "set")).mkdir(0o700)
        files.write_folder(new, items_of(dataset, attributes))
        path = home / pictures.digest_of(sorted(new.iterdir()))
        with files.locked(home / ".lock"):
            return path if path.exists() else new.rename(path)


def train(script: scripts.Named, **values: Any) -> "Run":
    """Train or resume a script such as "vae", or a file of your own, with its flags as keywords."""
    runs.require_discrete({"model": script})
    devices.require_usual_modes()
    if values.get("sample") or values.get("where"):
        raise InputError("train only trains. To sample, use proregen.load(run).sample().")
    device = devices.device_named(str(values.get("device") or "auto"))
    data_dir = Path(values.get("data_dir") or default_data_dir()).expanduser()
    with callers_random_state(device), torch.enable_grad():
        if not isinstance(values.get("dataset"), str | os.PathLike | None):
            values["attributes"] = attributes = values.get("attributes") or ("x1", "x2")
            values["dataset"] = stored(values["dataset"], attributes, data_dir / "in-memory")
        run = scripts.named(script, values).execute(values, flags.as_words(values))
    return load(run, str(device), data_dir, None if str(script) in scripts.SCRIPTS else script)


def load(
    run: str | os.PathLike,
    device: str = "auto",
    data_dir: str | os.PathLike | None = None,
    script: scripts.Named | None = None,
) -> "Run":
    """A finished run. One that a script of your own made needs that script."""
    folder, data_dir = runs.located(Path(run).expanduser()), Path(data_dir or default_data_dir())
    return Run(folder.resolve(), devices.device_named(str(device)), data_dir.expanduser(), script)


class Run:
    """Images go in and out as uint8 tensors, N × C × H × W. Attribute values are their names."""

    def __init__(self, folder: Path, device: torch.device, data_dir: Path, own: Any = None) -> None:
        devices.require_usual_modes()
        self.folder, self.device, self.data_dir, self.own = folder, device, data_dir, own
        state = runs.load_checkpoint(folder)
        runs.require_discrete(state["settings"])
        if not runs.is_trained(state):
            raise InputError(f"{folder} has not finished training. Resume that run first.")
        script, self.layout = scripts.of_run(state, own), Layout(**state["layout"])
        self.settings = commands.settings_from(script.preset("small", "cmnist"), state["settings"])
        self.is_editor = self.settings.model == "edit"
        with callers_random_state(device):
            self.model = script.model(self.layout, self.settings, state, device).eval()

    def __repr__(self) -> str:
        return f"proregen.load({str(self.folder)!r})"

    def __reduce__(self) -> tuple:
        """A DataLoader's worker opens the run again."""
        return Run, (self.folder, self.device, self.data_dir, self.own)

    @cached_property
    def results(self) -> runs.Record:
        return runs.load_results(self.folder)

    @cached_property
    def dataset(self) -> data.Dataset:
        return metrics.TASK.dataset_of(self.folder, self.results, self.data_dir)

    def sample(
        self,
        x1: object = None,
        x2: object = None,
        n: int = 100,
        seed: int = 0,
        anyway: bool = False,
    ) -> Tensor:
        """An attribute that is left out takes each value in turn. Edits are of rare pairs."""
        return self.draw(
            asking.request(self.layout, x1, x2, n, self.is_editor), seed, anyway
        ).images

    def edit(self, images: Any, x1: object, x2: object, seed: int = 0) -> Tensor:
        """Images that show x1 with its usual x2, changed to have this one."""
        if not self.is_editor:
            raise InputError(f'{self.folder} draws, and cannot edit. Use proregen.train("edit").')
        images, channels = torch.as_tensor(images).cpu(), self.layout.channels
        if images.dtype != torch.uint8 or images.dim() != 4 or images.shape[1] != channels:
            raise InputError(
                f"give uint8 images of N × {channels} × H × W, "
                f"not {images.dtype} of {tuple(images.shape)}."
            )
        if x1 is None or x2 is None:
            raise InputError("name x1, what the images show, and x2, what they are to get.")
        asked = asking.request(self.layout, x1, x2, len(images))
        small = F.interpolate(images, (self.layout.size,) * 2, mode="bilinear", antialias=True)
        with callers_random_state(self.device):
            edits = edit_files.edited(self.model.edit, small, asked, seed, self.device).images
        return torch.stack(list(map(edit_files.enlarged, images, small, edits)))

    def balanced(self, seed: int = 0, anyway: bool = False) -> TensorDataset:
        """(image, x1, x2): the real training images, and as many drawn as even the pairs out."""
        verdict.refuse_harm(self.folder, anyway, "anyway=True")
        train = self.dataset.train
        have = tuple(self.layout.counts(train).flatten().tolist())
        if len(set(have)) > 1:
            train = train.join(
                self.draw(asking.balance(replace(self.layout, have=have)), seed, anyway)
            )
        return TensorDataset(train.images, train.x1, train.x2)

    def draw(self, asked: Labels, seed: int, anyway: bool) -> Split:
        devices.require_usual_modes()
        with callers_random_state(self.device):
            if not self.is_editor:
                return metrics.generate(self.model.sample, asked, seed, self.device)
            train = self.dataset.train
            sources = train.images[edit_files.sources_for(asked, train, self.layout, seed)]
            edits = edit_files.edited(self.model.edit, sources, asked, seed, self.device)
        if (fault := edit_files.objects_lost(sources, edits.images)) and not anyway:
            raise InputError(f"{fault} anyway=True gives them.")
        return edits
