"""Corrupted-CIFAR10 (section 5.3): five classes, each of which mostly has its own corruption."""

from pathlib import Path

import torch
from torch import Tensor
from torchvision.datasets import CIFAR10

from . import pictures
from .base import Choice, Dataset, InputError, Layout, Split, deal, fixed_rng, rank_within
from .files import locked

CLASSES = ("automobile", "bird", "dog", "horse", "ship")  # as CIFAR-10 names them
CORRUPTIONS = ("gaussian", "shot", "impulse", "contrast", "brightness")

Photos = tuple[Tensor, Tensor]  # clean images (N, 3, 32, 32) uint8, and their index in CLASSES (N,)


def from_torchvision(data_dir: Path, train: bool) -> Photos:
    try:
        with locked(data_dir / "cache" / "cifar10.lock"):  # runs that start together wait
            cifar = CIFAR10(data_dir, train=train, download=True)
    except Exception as error:  # a failed download and a cut file raise many different types
        raise InputError(
            f"CIFAR-10 could not be read or downloaded. Put cifar-10-batches-py in {data_dir}, or "
            f"image files in {data_dir / 'cifar10'}/{{train,test}}/CLASS, or go online."
        ) from error
    ours = torch.tensor([CLASSES.index(c) if c in CLASSES else -1 for c in cifar.classes])
    x1 = ours[cifar.targets]
    return torch.from_numpy(cifar.data).permute(0, 3, 1, 2)[x1 >= 0], x1[x1 >= 0]


def from_folders(folder: Path, cache: Path | None = None) -> Photos:
    files = [pictures.find(folder / name) for name in CLASSES]
    for name, found in zip(CLASSES, files, strict=True):
        if len(found) < len(CORRUPTIONS):
            raise InputError(f"{folder / name} holds {len(found)} images. Put that class there.")
    x1 = torch.repeat_interleave(torch.tensor([len(found) for found in files]))
    return pictures.read_all({path: str(path) for found in files for path in found}, 32, cache), x1


def corrupt(y: Tensor, name: str, rng: torch.Generator) -> Tensor:
    """CIFAR-10-C (Hendrycks and Dietterich, 2019) on pixels in [0, 1]. Ours: at severity 5."""
    if name == "gaussian":
        return y + 0.1 * torch.randn(y.shape, generator=rng)
    if name == "shot":
        return torch.poisson(50 * y, generator=rng) / 50
    if name == "impulse":
        u = torch.rand(y.shape, generator=rng)
        return torch.where(u < 0.07, (u < 0.035).float(), y)
    if name == "contrast":
        return torch.lerp(y.mean((2, 3), keepdim=True), y, 0.15)
    value = y.amax(1, keepdim=True)  # brightness: HSV's value rises, and hue and saturation stay
    return torch.where(value > 0, y / value, 1) * (value + 0.3).clamp(max=1)


def corrupted(clean: Tensor, x1: Tensor, x2: Tensor, rng: torch.Generator) -> Split:
    images = torch.empty_like(clean)
    for i, name in enumerate(CORRUPTIONS):
        y = corrupt(clean[x2 == i] / 255, name, rng)
        images[x2 == i] = (255 * y.clamp(0, 1)).to(torch.uint8)
    return Split(x1, x2, torch.empty(len(x1), 0), images)


def biased(clean: Tensor, x1: Tensor, corr: float, rng: torch.Generator) -> Split:
    """Table 5: 4,000 of each class's 5,000 images, of which a share 1 - corr is the minority."""
    rows = torch.randperm(len(x1), generator=rng)
    rows = rows[rank_within(x1[rows]) < x1.bincount().min() * 4 // 5]
    rows = rows[x1[rows].argsort(stable=True)]
    return corrupted(clean[rows], x1[rows], deal(x1[rows], round((1 - corr) * len(rows)), 5), rng)


def balanced(clean: Tensor, x1: Tensor, rng: torch.Generator, shift: int = 0) -> Split:
    rank = rank_within(x1)
    rows = rank < x1.bincount().min() // 5 * 5
    return corrupted(clean[rows], x1[rows], (rank[rows] + shift) % 5, rng)


def build(choice: Choice) -> Dataset:
    folder = choice.data_dir / "cifar10"
    if folder.is_dir() and not (choice.data_dir / CIFAR10.base_folder).is_dir():
        source = "CIFAR-10 as image files"
        train, test = (
            from_folders(folder / part, choice.data_dir / "cache") for part in ("train", "test")
        )
    else:
        source = "CIFAR-10's original batches"
        train, test = (from_torchvision(choice.data_dir, part) for part in (True, False))
    corr, fixed = 0.2 if choice.corr == "balanced" else float(choice.corr), fixed_rng()
    # The oracle meets each photo twice: the second time mirrored, and with another corruption.
    plain, mirrored = balanced(*train, fixed), balanced(train[0].flip(3), train[1], fixed, shift=2)
    twice = {
        name: torch.cat([column, vars(mirrored)[name]]) for name, column in vars(plain).items()
    }
    names = ("car", *CLASSES[1:]), CORRUPTIONS
    return Dataset(
        Layout(("object", "corruption"), *names, tuple(range(5)), 3, size=32, source=source),
        train=biased(*train, corr, torch.Generator().manual_seed(choice.seed)),
        oracle_train=Split(**twice),
        held_out=balanced(*test, fixed),
    )
