"""Image sets in which two attributes, x1 and x2, are correlated.

    python data.py --dataset cmnist --corr 0.99 --out preview/
    python data.py --dataset photos/ --attributes species background

prints the count of each attribute pair, and writes train.png and train.npz. Each set is built by
a module in imagesets/, and described in docs/datasets.md.
"""

import argparse
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from imagesets import ccifar, celeba, cmnist, label_file, mnistcorr, own
from imagesets.base import Choice, fixed_rng, rank_within
from imagesets.base import Dataset as Dataset
from imagesets.base import InputError as InputError
from imagesets.base import Labels as Labels
from imagesets.base import Layout as Layout
from imagesets.base import Split as Split
from imagesets.base import to_float as to_float
from imagesets.base import to_uint8 as to_uint8

# ------------------------------------------------------------------------------------------------
# Choosing a dataset

DATASETS = {"cmnist": cmnist, "mnistcorr": mnistcorr, "ccifar": ccifar, "celeba": celeba}
GENERATED = ("cmnist", "mnistcorr", "ccifar")  # x2 is drawn on, so no strength is the natural one
CHOSEN_BY = ("dataset", "corr", "attributes", "size", "swap", "unseen", "preset", "seed")  # flags
MAX_SAMPLES = 1_000_000  # they are held in memory


def default_data_dir() -> Path:
    return Path(os.environ.get("PROREGEN_DATA") or "~/.cache/proregen").expanduser()


def swapped(dataset: Dataset) -> Dataset:
    """One of the paper's sets with x1 and x2 exchanged. End points go, since they belong to x2."""
    was, splits = dataset.layout, (dataset.train, dataset.oracle_train, dataset.held_out)
    layout = replace(was, x1_names=was.x2_names, x2_names=was.x1_names, n_extra=0)
    layout = replace(layout, attributes=was.attributes[::-1])  # value i still goes with value i
    return Dataset(layout, *(Split(s.x2, s.x1, s.extra[:, :0], s.images) for s in splits))


def without_pairs(dataset: Dataset, share: float, seed: int) -> Dataset:
    """A share of the minority's pairs leaves the training set. The judge keeps its images."""
    layout, train = dataset.layout, dataset.train
    rare = layout.pair(train[~layout.is_majority(train)]).unique()
    if not 0 < (n := round(share * len(rare))) < len(rare):
        raise InputError(
            f"--unseen {share} takes {n} of the {len(rare)} minority pairs. "
            "Give a share that takes some and leaves some."
        )
    gone = rare[torch.randperm(len(rare), generator=torch.Generator().manual_seed(seed))[:n]]
    have = tuple(torch.tensor(layout.have).index_fill(0, gone, 0).tolist())
    layout = replace(layout, unseen=tuple(sorted(gone.tolist())), have=have)
    return replace(dataset, layout=layout, train=train[~layout.is_unseen(train)])


def load(
    name: str = "cmnist",
    corr: float | str = 0.99,
    seed: int = 0,
    data_dir: Path | None = None,
    demo: bool = False,
    attributes: tuple[str, str] | None = None,
    size: int | None = None,
    swap: bool = False,
    unseen: float | None = None,
) -> Dataset:
    """A dataset by name, or a folder of images with the two attributes to read and a size.

    The seed draws the training set. `demo` builds on the bundled digits, with no download.
    """
    if name in GENERATED and corr == "natural":
        raise InputError(f"{name} has no natural correlation. Use --corr 0.99 or --corr balanced.")
    if swap and name not in DATASETS:  # a folder's majority has to be found anew
        attributes, swap = attributes and attributes[::-1], False
    choice = Choice(name, corr, seed, data_dir or default_data_dir(), demo, attributes, size)
    dataset = DATASETS.get(name, own).build(choice)
    if swap:
        dataset = swapped(dataset)
    layout, train = dataset.layout, dataset.train
    if not isinstance(corr, str) and layout.is_majority(train).all():
        raise InputError(f"--corr {corr} leaves no minority image among {len(train):,}. Lower it.")
    have = layout.have or tuple(layout.counts(train).flatten().tolist())
    dataset = replace(dataset, layout=replace(layout, have=have))
    return without_pairs(dataset, unseen, seed) if unseen else dataset


def parse_dataset(text: str) -> str:
    """A folder becomes its full path, so that every way to type it names the same run."""
    if text in DATASETS:
        return text
    if not text or not Path(text).expanduser().is_dir():
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a folder. Give one, or choose from: {', '.join(DATASETS)}"
        )
    return str(Path(text).expanduser().resolve())


def parse_share(text: str) -> float:
    try:  # in decimal, so that 99.9% and 0.999 are the same number and name the same run
        share = float(Decimal(text[:-1]) / 100 if text.endswith("%") else text)
    except (ValueError, ArithmeticError):
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a share. Write one as in 0.99 or 99%")
    return share


def parse_corr(text: str) -> float | str:
    if text in ("balanced", "natural"):
        return text
    corr = parse_share(text)
    if corr in (0, 1):
        none = "minority" if corr else "majority"
        raise argparse.ArgumentTypeError(f"{text} leaves no {none} image. Try 0.99, or balanced")
    return corr


def whole_number(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    """The type of a flag that counts something."""

    def parse(text: str) -> int:
        if text.isdecimal() and low <= int(text) <= high:
            return int(text)
        raise argparse.ArgumentTypeError(f"give a whole number from {low} to {high}, not {text}")

    return parse


def add_data_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        default=default_data_dir(),
        type=lambda text: Path(text).expanduser(),
        help="downloads and caches (default: $PROREGEN_DATA, else ~/.cache/proregen)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that decide which images a script works on."""
    add = parser.add_argument
    names = ", ".join(DATASETS)
    add("--dataset", default="cmnist", type=parse_dataset, help=f"{names}, or a folder of images")
    add("--corr", type=parse_corr, help="0.99, 99%% or balanced (celeba, folders: also natural)")
    add("--attributes", nargs=2, metavar=("X1", "X2"), help="a folder's two label columns")
    add("--size", type=int, choices=own.SIZES, help="the side of a folder's images (default: 32)")
    add("--swap", action="store_true", help="exchange x1 and x2, in flags and saved files too")
    add("--unseen", type=parse_share, help="leave this share of the rare pairs out of training")
    add(
        "--preset",
        default="small",
        choices=("demo", "small", "paper"),
        help="demo: bundled digits. small (default): sized for a CPU. paper: sized for a GPU",
    )
    add("--seed", default=0, type=whole_number(0), help="default: 0")
    add_data_dir(parser)


def chosen(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that name a dataset, with the defaults that depend on which one it is."""
    is_folder = args.dataset not in DATASETS
    if not is_folder and (args.attributes or args.size):
        raise InputError(f"--attributes and --size are for folders. {args.dataset} sets its own.")
    return {
        "dataset": args.dataset,
        "corr": args.corr or (0.99 if args.dataset in GENERATED else "natural"),
        "attributes": args.attributes and tuple(map(label_file.column_name, args.attributes)),
        "size": (args.size or own.SIZES[0]) if is_folder else None,
        "swap": args.swap,
        "unseen": getattr(args, "unseen", None) or None,
    }


def short_name(dataset: str, attributes: tuple[str, str] | None, size: int | None) -> str:
    """For a run's folder. Column names are the user's text, so only their hash enters a path."""
    if dataset in DATASETS:
        return dataset
    digest = hashlib.sha256(json.dumps([dataset, attributes]).encode()).hexdigest()
    return "_".join([*re.findall(r"\w+", Path(dataset).name[:40]), str(size), digest[:6]])


def from_arguments(args: argparse.Namespace) -> Dataset:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log's encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    named = chosen(args)
    demo = args.preset == "demo"
    return load(named.pop("dataset"), seed=args.seed, data_dir=args.data_dir, demo=demo, **named)


def for_training(args: argparse.Namespace) -> Dataset:
    """A set that we did not generate is described first, so that a wrong label shows at once."""
    dataset = from_arguments(args)
    if args.dataset not in GENERATED:
        print(describe(dataset), flush=True)
    if dataset.layout.is_majority(dataset.train).all():
        raise InputError(f"{args.dataset} has no minority image to learn from. Add some.")
    return dataset


# ------------------------------------------------------------------------------------------------
# What to ask a model for


def asking_for(layout: Layout, pairs: Tensor) -> Labels:
    """Labels for these values of Layout.pair, with end points where the dataset has them."""
    x1, x2 = pairs // layout.n2, pairs % layout.n2
    extra = mnistcorr.end_points(x2, fixed_rng()) if layout.n_extra else torch.empty(len(x1), 0)
    return Labels(x1, x2, extra)


def request(layout: Layout, x1: str | None, x2: str | None, n: int) -> Labels:
    """n labels with the named values. An attribute that is not named takes each value in turn."""
    choices = []
    for flag, typed, names in ("--x1", x1, layout.x1_names), ("--x2", x2, layout.x2_names):
        name = typed and label_file.tidy(typed)
        if name is not None and name not in names:
            raise InputError(f"{flag} {name} is out of range. Choose from: {', '.join(names)}.")
        choices.append(torch.tensor([i for i, value in enumerate(names) if name in (None, value)]))
    pairs = (choices[0][:, None] * layout.n2 + choices[1]).flatten()
    return asking_for(layout, pairs[torch.arange(n) % len(pairs)])


def balance(layout: Layout) -> Labels:
    """What brings every pair up to the largest one."""
    missing = max(layout.have) - torch.tensor(layout.have)
    if not 0 < missing.sum() <= MAX_SAMPLES:
        raise InputError(
            f"evening the set out takes {int(missing.sum()):,} images, and one command draws 1 to "
            f"{MAX_SAMPLES:,}. Use --x1, --x2 and --samples instead of --balance."
        )
    return asking_for(layout, torch.repeat_interleave(missing))


def requested(layout: Layout, args: argparse.Namespace) -> Labels:
    if not args.balance:
        return request(layout, args.x1, args.x2, args.samples or 100)
    if (args.x1, args.x2, args.samples) != (None, None, None):
        raise InputError("--balance chooses the pairs and counts. Drop --x1, --x2 and --samples.")
    return balance(layout)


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
            print(json.dumps(row, ensure_ascii=False), file=metadata)


# ------------------------------------------------------------------------------------------------
# Preview


def describe(dataset: Dataset) -> str:
    """The count of each pair, what m(x1) finds in them, and what a user should know of that."""
    layout, train = dataset.layout, dataset.train
    counts, majority = layout.counts(train), int(layout.is_majority(train).sum())
    table = [["", *layout.x2_names, "m(x1)"]]
    for name, row, usual in zip(layout.x1_names, counts.tolist(), layout.pairing, strict=True):
        table.append([name, *map(str, row), layout.x2_names[usual]])
    width = 2 + max(len(cell) for row in table for cell in row)
    lines = [
        "Training images by {} (rows) and {} (columns)".format(*layout.attributes),
        *("".join(cell.rjust(width) for cell in row) for row in table),
        f"{majority} majority, {len(train) - majority} minority; {len(dataset.held_out)} held out",
    ]
    if empty := [layout.name(x1, x2) for x1, x2 in (counts == 0).nonzero().tolist()]:
        lines.append(
            f"warning: no training image shows {', '.join(empty[:5])}"
            + (f" or {len(empty) - 5} other pairs" if len(empty) > 5 else "")
            + ". A model can only guess at such a pair."
        )
    # m(x1) should put right a good part of what the commonest x2, as a blind guess, gets wrong.
    blind = int(counts.sum(0).max())
    if majority - blind < 0.25 * (len(train) - blind):
        lines.append(
            "warning: {} and {} are hardly correlated. ".format(*layout.attributes)
            + "An ordinary model (baselines.py --method naive) is likely to do better."
        )
    return "\n".join(lines)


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
    cells = shown.images.new_zeros(dataset.layout.n1, 30, *shown.images.shape[1:])
    cells[shown.x1, rank_within(shown.x1)] = shown.images
    args.out.mkdir(parents=True, exist_ok=True)
    save_png(args.out / "train.png", make_grid(cells.flatten(0, 1), 30))
    save_npz(args.out / "train.npz", train)
    print(f"Wrote train.png and train.npz in {args.out}")


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
