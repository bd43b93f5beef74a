"""Image sets in which two attributes, x1 and x2, are correlated.

    python data.py --dataset cmnist --corr 0.99 --out preview/

prints the count of each attribute pair, and writes train.png and train.npz.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.datasets import MNIST
from torchvision.utils import make_grid


class InputError(ValueError):
    """Something the user can put right. The message gives the cause and the remedy."""


# ------------------------------------------------------------------------------------------------
# What every dataset provides

L = TypeVar("L", bound="Labels")


@dataclass(frozen=True)
class Labels:
    """What N images show, or are asked to show. Indexing selects rows."""

    x1: Tensor  # (N,) int64, an index into Layout.x1_names
    x2: Tensor  # (N,) int64, an index into Layout.x2_names
    extra: Tensor  # (N, E) float32, conditioning that is given but not judged; E may be 0

    def __len__(self) -> int:
        return len(self.x1)

    def __getitem__(self: L, rows: Tensor | slice) -> L:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def to(self: L, device: torch.device | str) -> L:
        return type(self)(**{name: column.to(device) for name, column in vars(self).items()})

    def draw(self: L, n: int) -> L:
        """n random rows, chosen on the device that holds them."""
        return self[torch.randint(len(self), (n,), device=self.x1.device)]


@dataclass(frozen=True)
class Split(Labels):
    images: Tensor  # (N, C, H, W) uint8


@dataclass(frozen=True)
class Layout:
    """All that a model needs to know of a dataset. Plain values, so that a checkpoint holds it."""

    attributes: tuple[str, str]  # what x1 and x2 are called
    x1_names: tuple[str, ...]
    x2_names: tuple[str, ...]
    pairing: tuple[int, ...]  # the x2 that usually goes with each x1
    channels: int
    size: int  # images are square

    @property
    def n1(self) -> int:
        return len(self.x1_names)

    @property
    def n2(self) -> int:
        return len(self.x2_names)

    def is_majority(self, labels: Labels) -> Tensor:
        return labels.x2 == labels.x1.new_tensor(self.pairing)[labels.x1]

    def pair(self, labels: Labels) -> Tensor:
        """One number for each (x1, x2), in the order in which a grid is read."""
        return labels.x1 * self.n2 + labels.x2

    def counts(self, labels: Labels) -> Tensor:
        return self.pair(labels).bincount(minlength=self.n1 * self.n2).view(self.n1, self.n2)


@dataclass(frozen=True)
class Dataset:
    layout: Layout
    train: Split  # biased, and all that a model may see
    oracle_train: Split  # balanced, for the judge alone
    held_out: Split  # balanced, and nothing is trained on it


def to_float(images: Tensor) -> Tensor:
    """uint8 to [-1, 1], the range that every network works in."""
    return images / 127.5 - 1


def to_uint8(y: Tensor) -> Tensor:
    return ((y + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def rank_within(group: Tensor) -> Tensor:
    """For each row, how many earlier rows are in its group: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    in_order, order = group.sort(stable=True)
    return (torch.arange(len(group)) - torch.searchsorted(in_order, in_order))[order.argsort()]


# ------------------------------------------------------------------------------------------------
# Colored-MNIST (section 5.1): x1 is the digit, x2 the colour, and colour i goes with digit i

PALETTE = (  # the colours of "Learning from Failure" (Nam et al., 2020)
    (0.983682, 0.312519, 0.168575),
    (0.990530, 0.915605, 0.351512),
    (0.672964, 0.461070, 0.579808),
    (0.783252, 0.831556, 0.601329),
    (0.088016, 0.777963, 0.981808),
    (0.321393, 0.961055, 0.446450),
    (0.024616, 0.235650, 0.758666),
    (0.555247, 0.101580, 0.761763),
    (0.207723, 0.392949, 0.018702),
    (0.833658, 0.202409, 0.266943),
)
SIGMA = 0.005  # how far one image's colour strays from the palette's
CMNIST_IMAGES = 55_000  # Table 3
BUNDLED_DIGITS = Path(__file__).parent / "assets" / "digits.npz"

Digits = tuple[Tensor, Tensor]  # grey images (N, 28, 28) uint8, and their classes (N,)


def mnist(data_dir: Path) -> tuple[Digits, Digits]:
    """MNIST's training and test digits."""
    try:
        train, test = (MNIST(data_dir, train=part, download=True) for part in (True, False))
    except Exception as error:  # a failed download and a cut file raise many different types
        raise InputError(
            f"MNIST could not be read or downloaded. Put its four unpacked *-ubyte files in "
            f"{data_dir / 'MNIST' / 'raw'}, or empty that folder and go online. "
            "--preset demo needs no download."
        ) from error
    return (train.data, train.targets), (test.data, test.targets)


def bundled_digits() -> tuple[Digits, Digits]:
    """The 5,000 MNIST digits in assets/: 4,000 to train on, and 100 of each class held out."""
    with np.load(BUNDLED_DIGITS) as file:
        grey, digit = torch.from_numpy(file["images"]), torch.from_numpy(file["digits"]).long()
    held = rank_within(digit) < 100
    return (grey[~held], digit[~held]), (grey[held], digit[held])


def paint(grey: Tensor, digit: Tensor, colour: Tensor, rng: torch.Generator) -> Split:
    rgb = torch.tensor(PALETTE)[colour] + SIGMA * torch.randn(len(grey), 3, generator=rng)
    images = rgb.clamp(0, 1)[:, :, None, None] * grey[:, None]  # (N, 3, 28, 28), black stays black
    return Split(digit, colour, torch.empty(len(grey), 0), images.to(torch.uint8))


def paint_biased(grey: Tensor, digit: Tensor, corr: float, rng: torch.Generator) -> Split:
    """A share 1 - corr takes any of the ten colours, so the minority is 0.9 of that (Table 3).

    Colours are dealt out in turn rather than drawn: at 99.5% a pair has under three images, and
    chance would leave some pairs with none.
    """
    rows = torch.randperm(len(digit), generator=rng)[:CMNIST_IMAGES]
    rows = rows[digit[rows].argsort(stable=True)]  # digit by digit, so that each gets its share
    n_minority = round(0.9 * (1 - corr) * len(rows))
    turn = torch.arange(n_minority)
    shift = torch.zeros_like(rows)  # from the digit's own colour
    shift[turn * len(rows) // max(n_minority, 1)] = 1 + turn % 9
    return paint(grey[rows], digit[rows], (digit[rows] + shift) % 10, rng)


def paint_balanced(grey: Tensor, digit: Tensor, rng: torch.Generator) -> Split:
    """Equally many images of every pair, as many as the rarest digit allows. None is used twice."""
    rank = rank_within(digit)
    rows = rank < digit.bincount().min() // 10 * 10
    return paint(grey[rows], digit[rows], rank[rows] % 10, rng)


def cmnist(corr: float | str, seed: int, data_dir: Path, demo: bool) -> Dataset:
    if corr == "natural":
        raise InputError("cmnist has no natural correlation. Use --corr 0.99 or --corr balanced.")
    train, test = bundled_digits() if demo else mnist(data_dir)
    names = tuple("0123456789")
    strength = 0.0 if corr == "balanced" else float(corr)
    fixed = torch.Generator().manual_seed(2026)  # every seed and strength meets the same judge
    return Dataset(
        Layout(("digit", "colour"), names, names, tuple(range(10)), channels=3, size=28),
        train=paint_biased(*train, strength, torch.Generator().manual_seed(seed)),
        oracle_train=paint_balanced(*train, fixed),
        held_out=paint_balanced(*test, fixed),
    )


# ------------------------------------------------------------------------------------------------
# Choosing a dataset

DATASETS = {"cmnist": cmnist}
MAX_SAMPLES = 1_000_000  # they are held in memory


def default_data_dir() -> Path:
    return Path(os.environ.get("PROREGEN_DATA") or "~/.cache/proregen").expanduser()


def load(
    name: str = "cmnist",
    corr: float | str = 0.99,
    seed: int = 0,
    data_dir: Path | None = None,
    demo: bool = False,
) -> Dataset:
    """The seed draws the training set. `demo` builds on the bundled digits, with no download."""
    if name not in DATASETS:
        raise InputError(f"unknown dataset {name!r}. Choose from: {', '.join(DATASETS)}.")
    dataset = DATASETS[name](corr, seed, data_dir or default_data_dir(), demo)
    if dataset.layout.is_majority(dataset.train).all():
        raise InputError(
            f"--corr {corr} leaves no minority image among {len(dataset.train):,}. Lower it."
        )
    return dataset


def parse_corr(text: str) -> float | str:
    if text in ("balanced", "natural"):
        return text
    try:  # in decimal, so that 99.9% and 0.999 are the same number and name the same run
        corr = float(Decimal(text[:-1]) / 100 if text.endswith("%") else text)
    except (ValueError, ArithmeticError):
        corr = -1
    if corr == 1:
        raise argparse.ArgumentTypeError(f"{text} leaves no minority image. Lower it, as in 0.99")
    if not 0 < corr < 1:
        raise argparse.ArgumentTypeError(
            f"{text} is not a share between 0 and 1. Write it as 0.99 or 99%, or use 'balanced'"
        )
    return corr


def whole_number(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    """The type of a flag that counts something."""

    def parse(text: str) -> int:
        if text.isdecimal() and low <= int(text) <= high:
            return int(text)
        raise argparse.ArgumentTypeError(f"give a whole number from {low} to {high}, not {text}")

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that decide which images a script works on."""
    add = parser.add_argument
    add("--dataset", default="cmnist", choices=DATASETS, help="default: cmnist")
    add("--corr", default=0.99, type=parse_corr, help="0.99 (default), 99%% or balanced")
    add(
        "--preset",
        default="small",
        choices=("demo", "small", "paper"),
        help="demo: bundled digits. small (default): sized for a CPU. paper: sized for a GPU",
    )
    add("--seed", default=0, type=whole_number(0), help="default: 0")
    add(
        "--data-dir",
        default=default_data_dir(),
        type=lambda text: Path(text).expanduser(),
        help="downloads and caches (default: $PROREGEN_DATA, else ~/.cache/proregen)",
    )


def from_arguments(args: argparse.Namespace) -> Dataset:
    return load(args.dataset, args.corr, args.seed, args.data_dir, demo=args.preset == "demo")


def request(layout: Layout, x1: str | None, x2: str | None, n: int) -> Labels:
    """n labels with the named values. An attribute that is not named takes each value in turn."""
    choices = []
    for flag, name, names in ("--x1", x1, layout.x1_names), ("--x2", x2, layout.x2_names):
        if name is not None and name not in names:
            raise InputError(f"{flag} {name} is out of range. Choose from: {', '.join(names)}.")
        choices.append(torch.tensor([i for i, value in enumerate(names) if name in (None, value)]))
    pairs = torch.cartesian_prod(*choices)  # (pairs, 2)
    asked = pairs[torch.arange(n) % len(pairs)]
    return Labels(asked[:, 0], asked[:, 1], torch.empty(n, 0))


# ------------------------------------------------------------------------------------------------
# Labelled images as files


def save_npz(path: Path, split: Split) -> None:
    images = split.images.permute(0, 2, 3, 1).numpy()  # (N, H, W, C), as image libraries expect
    np.savez_compressed(path, images=images, x1=split.x1.numpy(), x2=split.x2.numpy())


def load_npz(path: Path, layout: Layout) -> Split:
    try:
        with np.load(path) as file:
            images, x1, x2 = file["images"], file["x1"], file["x2"]
    except Exception as error:  # missing, cut short, another format, or other names
        raise InputError(
            f"{path} could not be read ({error}). "
            "Write it with numpy.savez(path, images=..., x1=..., x2=...)."
        ) from error
    shape = (layout.size, layout.size, layout.channels)
    if images.dtype != np.uint8 or images.shape[1:] != shape or len(images) == 0:
        raise InputError(
            f"{path}: images is {images.dtype} of shape {images.shape}. "
            f"Save one or more uint8 images, 0 to 255, each of shape {shape}."
        )
    for name, labels, n in ("x1", x1, layout.n1), ("x2", x2, layout.n2):
        if labels.shape != (len(images),) or not np.isin(labels, np.arange(n)).all():
            raise InputError(
                f"{path}: {name} does not fit the images. "
                f"Save an array of shape ({len(images)},) with whole numbers from 0 to {n - 1}."
            )
    x1, x2 = (torch.from_numpy(labels.astype(np.int64)) for labels in (x1, x2))
    return Split(x1, x2, torch.empty(len(x1), 0), torch.from_numpy(images).permute(0, 3, 1, 2))


def save_png(path: Path, image: Tensor) -> None:
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(path)


def empty_folder(folder: Path) -> Path:
    """A place for save_folder. Made before the images are, so that a bad path costs no work."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Give --out a new folder.")
    return folder


def save_folder(folder: Path, split: Split, layout: Layout) -> None:
    """Numbered PNGs and a metadata.jsonl: the Hugging Face image-folder convention."""
    with open(empty_folder(folder) / "metadata.jsonl", "w", encoding="utf-8") as metadata:
        for i, image in enumerate(split.images):
            values = layout.x1_names[split.x1[i]], layout.x2_names[split.x2[i]]
            row = {"file_name": f"{i:06}.png", **dict(zip(layout.attributes, values, strict=True))}
            save_png(folder / row["file_name"], image)
            print(json.dumps(row), file=metadata)


# ------------------------------------------------------------------------------------------------
# Preview


def describe(dataset: Dataset) -> str:
    layout, train = dataset.layout, dataset.train
    table = [["", *layout.x2_names]]
    for name, counts in zip(layout.x1_names, layout.counts(train).tolist(), strict=True):
        table.append([name, *map(str, counts)])
    width = 2 + max(len(cell) for row in table for cell in row)
    majority = int(layout.is_majority(train).sum())
    return "\n".join(
        [
            "Training images by {} (rows) and {} (columns)".format(*layout.attributes),
            *("".join(cell.rjust(width) for cell in row) for row in table),
            f"{majority} majority, {len(train) - majority} minority; "
            f"{len(dataset.held_out)} balanced images held out",
        ]
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Count and picture a training set.")
    add_arguments(parser)
    parser.add_argument("--out", default="preview", type=Path, help="default: preview/")
    args = parser.parse_args(argv)

    dataset = from_arguments(args)
    train = dataset.train
    print(describe(dataset))
    # A row of random images for each x1, so that the minority is as rare as it is in training.
    rows = torch.randperm(len(train), generator=torch.Generator().manual_seed(args.seed))
    shown = train[rows[rank_within(train.x1[rows]) < 30]]
    args.out.mkdir(parents=True, exist_ok=True)
    save_png(args.out / "train.png", make_grid(shown.images[shown.x1.argsort(stable=True)], 30))
    save_npz(args.out / "train.npz", train)
    print(f"Wrote train.png and train.npz in {args.out}")


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
