"""proregen.train and proregen.load: a thin layer over the scripts, which raises and never exits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import data
import metrics
from beyond import edit_files
from data import Labels, Layout, Split
from support import devices, files, flags, runs
from support.errors import InputError
from support.settings import default_data_dir, short_hash
from tools import scripts

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset
from torchvision.transforms.functional import pil_to_tensor


@contextmanager
def callers_random_state(device: torch.device) -> Iterator[None]:
    """That of the CPU and of this device. Another card may not even work."""
    with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        yield


def as_uint8(image: Any) -> Tensor:
    y = (
        pil_to_tensor(image.convert("RGB"))
        if isinstance(image, Image.Image)
        else torch.as_tensor(image)
    )
    y = y[None] if y.dim() == 2 else y
    if y.is_floating_point() and y.min() >= 0 and y.max() <= 1:
        y = (255 * y).round().byte()
    if y.dtype != torch.uint8 or y.dim() != 3 or len(y) not in (1, 3):
        raise ValueError("an image is no PIL image, nor C × H × W in uint8 or from 0 to 1")
    return y.cpu()


def stored(dataset: Any, data_dir: Path) -> Path:
    """Images in memory become an .npz in the cache, so that their run can be resumed and scored."""
    try:
        rows = zip(*dataset, strict=True) if isinstance(dataset, tuple) else iter(dataset)
        images, x1, x2 = zip(*((as_uint8(y), a, b) for y, a, b in rows), strict=True)
        labels = [np.array([np.asarray(value).item() for value in x]) for x in (x1, x2)]
        pixels = torch.stack(images).permute(0, 2, 3, 1)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"dataset must give (image, x1, x2), with images of one size: {error}"
        ) from None
    name = short_hash([files.digest_of([pixels]), *(x.tolist() for x in labels)], 16)
    (folder := data_dir / "in-memory").mkdir(parents=True, exist_ok=True)
    files.save_arrays(folder / f"{name}.npz", images=pixels.numpy(), x1=labels[0], x2=labels[1])
    return folder / f"{name}.npz"


def train(script: str, **values: Any) -> "Run":
    """Train or resume: "vae", "gan", "ddpm", "edit" or "baselines", with its flags as keywords."""
    if values.get("sample") or values.get("where"):
        raise InputError("train only trains. To sample, use proregen.load(run).sample().")
    device = devices.device_named(str(values.get("device") or "auto"))
    data_dir = Path(values.get("data_dir") or default_data_dir()).expanduser()
    if isinstance(values.get("dataset"), Dataset | tuple | list):
        values["dataset"] = stored(values["dataset"], data_dir)
    with callers_random_state(device), torch.enable_grad():
        folder = scripts.named(script, values).execute(values, flags.as_words(values))
    return load(folder, str(device), data_dir)


def load(
    run: str | os.PathLike, device: str = "auto", data_dir: str | os.PathLike | None = None
) -> "Run":
    """A finished run of any family, baseline or the editor."""
    folder, data_dir = runs.located(Path(run).expanduser()), Path(data_dir or default_data_dir())
    return Run(folder.resolve(), devices.device_named(str(device)), data_dir.expanduser())


class Run:
    """Images go in and out as uint8 tensors, N × C × H × W. Attribute values are their names."""

    def __init__(self, folder: Path, device: torch.device, data_dir: Path) -> None:
        self.folder, self.device, self.data_dir = folder, device, data_dir
        state = runs.load_checkpoint(folder)
        if not runs.is_trained(state):
            raise InputError(f"{folder} has not finished training. Resume that run first.")
        script, self.layout = scripts.of_run(state["settings"]), Layout(**state["layout"])
        self.settings = runs.settings_from(script.preset("small", "cmnist"), state["settings"])
        self.is_editor = self.settings.model == "edit"
        with callers_random_state(device):
            self.model = script.model(self.layout, self.settings, state, device).eval()

    def __repr__(self) -> str:
        return f"proregen.load({str(self.folder)!r})"

    def __reduce__(self) -> tuple:
        """A DataLoader's worker opens the run again."""
        return Run, (self.folder, self.device, self.data_dir)

    @cached_property
    def results(self) -> runs.Record:
        return runs.load_results(self.folder)

    @cached_property
    def dataset(self) -> data.Dataset:
        return metrics.dataset_of(self.folder, self.results, self.data_dir)

    def sample(
        self,
        x1: object = None,
        x2: object = None,
        n: int = 100,
        seed: int = 0,
        anyway: bool = False,
    ) -> Tensor:
        """An attribute that is left out takes each value in turn. Edits are of rare pairs."""
        return self.draw(data.request(self.layout, x1, x2, n, self.is_editor), seed, anyway).images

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
        asked = data.request(self.layout, x1, x2, len(images))
        with callers_random_state(self.device):
            torch.manual_seed(seed)
            rows = enumerate(images)
            return torch.stack(
                [edit_files.at_any_size(self.model, y, asked[i : i + 1]) for i, y in rows]
            )

    def balanced(self, seed: int = 0, anyway: bool = False) -> TensorDataset:
        """(image, x1, x2): the real training images, and as many drawn as even the pairs out."""
        train = self.dataset.train
        have = tuple(self.layout.counts(train).flatten().tolist())
        if len(set(have)) > 1:
            train = train.join(
                self.draw(data.balance(replace(self.layout, have=have)), seed, anyway)
            )
        return TensorDataset(train.images, train.x1, train.x2)

    def draw(self, asked: Labels, seed: int, anyway: bool) -> Split:
        with callers_random_state(self.device):
            if not self.is_editor:
                return metrics.generate(self.model.sample, asked, seed, self.device)
            train = self.dataset.train
            sources = train.images[edit_files.sources_for(asked, train, self.layout, seed)]
            edits = edit_files.edited(self.model.edit, sources, asked, seed, self.device)
        if (fault := edit_files.objects_lost(sources, edits.images)) and not anyway:
            raise InputError(f"{fault} anyway=True gives them.")
        return edits
