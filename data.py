"""Image sets in which two attributes, x1 and x2, are correlated.

    python data.py --dataset cmnist --corr 0.99 --out preview/
    python data.py --dataset photos/ --attributes species background

prints the count of each attribute pair, and writes train.png and train.npz. Each set is built by
a module in imagesets/, and described in docs/datasets.md.
"""

import argparse
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from imagesets import ccifar, celeba, cmnist, label_file, mnistcorr, own
from imagesets.asking import MAX_SAMPLES, asking_for, balance, request
from imagesets.base import (
    Choice,
    Dataset,
    InputError,
    Labels,
    Layout,
    Reading,
    Split,
    rows_of,
    to_float,
    to_uint8,
)
from imagesets.exits import exit_on_error
from imagesets.own import read_samples as load_folder
from imagesets.preview import describe, save_preview, warnings_of_gaps
from imagesets.saving import empty_folder, load_npz, save_folder, save_npz, save_png

# ------------------------------------------------------------------------------------------------
# Choosing a dataset

DATASETS = {"cmnist": cmnist, "mnistcorr": mnistcorr, "ccifar": ccifar, "celeba": celeba}
GENERATED = ("cmnist", "mnistcorr", "ccifar")  # x2 is drawn on, so no strength is the natural one
READ_WITH = ("labels", "file_column", "ignore", "group", "bins", "skip_unreadable")  # a folder's
CHOSEN_BY = (
    "dataset",
    "corr",
    "attributes",
    "size",
    "swap",
    "unseen",
    "preset",
    "seed",
    *READ_WITH,
)


def default_data_dir() -> Path:
    return Path(os.environ.get("PROREGEN_DATA") or "~/.cache/proregen").expanduser()


def swapped(dataset: Dataset) -> Dataset:
    """One of the paper's sets with x1 and x2 exchanged. End points go, since they belong to x2."""
    was, splits = dataset.layout, (dataset.train, dataset.oracle_train, dataset.held_out)
    layout = replace(was, x1_names=was.x2_names, x2_names=was.x1_names, n_extra=0)
    layout = replace(layout, attributes=was.attributes[::-1])  # value i still goes with value i
    train, oracle_train, held_out = (Split(s.x2, s.x1, s.extra[:, :0], s.images) for s in splits)
    return Dataset(layout, train, oracle_train, held_out)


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
    stays = ~layout.is_unseen(train)
    files = tuple(compress(dataset.files, stays.tolist()))
    return replace(dataset, layout=layout, train=train[stays], files=files)


def load(
    name: str = "cmnist",
    corr: float | str | None = None,
    seed: int = 0,
    data_dir: Path | None = None,
    demo: bool = False,
    attributes: tuple[str, str] | None = None,
    size: int | None = None,
    swap: bool = False,
    unseen: float | None = None,
    **reading: Any,
) -> Dataset:
    """A dataset by name, or a folder of images with the two attributes to read and a size.

    The seed draws the training set. `demo` builds on the bundled digits, with no download. `corr`
    is 0.99 by default, but a folder is taken as it is. `reading` has a folder's other flags.
    """
    if corr is None:
        corr = 0.99 if name in DATASETS else "natural"
    if name in GENERATED and corr == "natural":
        raise InputError(f"{name} has no natural correlation. Use --corr 0.99 or --corr balanced.")
    how, data_dir = Reading(**tidied(reading)), data_dir or default_data_dir()
    choice = Choice(str(name), corr, seed, data_dir, demo, attributes, size, swap, how)
    dataset = DATASETS.get(name, own).build(choice)
    if swap and name in DATASETS:
        dataset = swapped(dataset)
    layout, train = dataset.layout, dataset.train
    if not isinstance(corr, str) and layout.is_majority(train).all():
        raise InputError(f"--corr {corr} leaves no minority image among {len(train):,}. Lower it.")
    have = layout.have or tuple(layout.counts(train).flatten().tolist())
    dataset = replace(dataset, layout=replace(layout, have=have))
    if unseen:
        dataset = without_pairs(dataset, unseen, seed)
    if name not in DATASETS and how.reader > 1:  # the folder still has the unseen pairs' images
        dataset = replace(dataset, layout=replace(dataset.layout, have=have))
    return dataset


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
    add = parser.add_argument_group("for a folder of own images").add_argument
    add("--attributes", nargs=2, metavar=("X1", "X2"), help="its two label columns")
    add("--size", type=int, choices=own.SIZES, help="the side of its images (default: 32)")
    add("--labels", metavar="FILE", help="its label table (default: found in the folder)")
    add("--file-column", metavar="NAME", help="the column that names the images (default: found)")
    add(
        "--ignore", nargs="+", action="extend", metavar="VALUE", help="leave out these labels' rows"
    )
    add("--group", metavar="COLUMN", help="rows that share its value are held out together")
    add("--bins", type=whole_number(2, 50), metavar="N", help="cut numbers into N quantiles")
    add("--skip-unreadable", action="store_true", help="go on without missing and damaged images")


def tidied(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags in the form that a run stores, so that every way to type one is the same."""
    flags = dict(flags)
    if flags.get("attributes"):
        flags["attributes"] = tuple(map(label_file.column_name, flags["attributes"]))
    for key in "file_column", "group":
        if flags.get(key):
            flags[key] = label_file.column_name(flags[key])
    if flags.get("labels"):
        flags["labels"] = str(Path(flags["labels"]).expanduser().resolve())
    if "ignore" in flags:
        flags["ignore"] = tuple(sorted({label_file.tidy(str(v)) for v in flags["ignore"] or ()}))
    if flags.get("unseen") == 0:
        flags["unseen"] = None
    return flags


def settled(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that name a dataset, with the defaults that depend on which one it is."""
    named = tidied({key: flags.get(key) for key in CHOSEN_BY})
    name = named["dataset"]
    named["corr"] = named["corr"] or (0.99 if name in GENERATED else "natural")
    if name not in DATASETS:
        named["size"] = named["size"] or own.SIZES[0]
        named["reader"] = flags.get("reader", Reading.reader)
    elif given := [key for key in ("attributes", "size", *READ_WITH) if named[key]]:
        names = " and ".join("--" + key.replace("_", "-") for key in given)
        raise InputError(f"flags such as {names} are for folders. {name} sets its own.")
    return named


def short_name(dataset: str, attributes: tuple[str, str] | None, size: int | None) -> str:
    """For a run's folder. Column names are the user's text, so only their hash enters a path."""
    if dataset in DATASETS:
        return dataset
    digest = hashlib.sha256(json.dumps([dataset, attributes]).encode()).hexdigest()
    return "_".join([*re.findall(r"\w+", Path(dataset).name[:40]), str(size), digest[:6]])


def from_settings(settings: Mapping[str, Any], data_dir: Path) -> Dataset:
    """The set that a run's settings name."""
    named: dict[str, Any] = {key: settings.get(key) for key in CHOSEN_BY}
    named["reader"] = settings.get("reader", 1)
    is_demo = named.pop("preset") == "demo"
    return load(named.pop("dataset"), data_dir=data_dir, demo=is_demo, **named)


def to_train_on(settings: Mapping[str, Any], data_dir: Path) -> Dataset:
    """A set that we did not generate is described first, so that a wrong label shows at once."""
    dataset, name = from_settings(settings, data_dir), settings["dataset"]
    for text in warnings_of_gaps(dataset) if name in GENERATED else [describe(dataset)]:
        print(text, flush=True)
    if dataset.layout.is_majority(dataset.train).all():
        raise InputError(f"{name} has no minority image to learn from. Add some.")
    return dataset


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Count and picture a training set.")
    add_arguments(parser)
    parser.add_argument("--out", default="preview", type=Path, help="default: preview/")
    args = parser.parse_args(argv)

    dataset = from_settings(settled(vars(args)), args.data_dir)
    print(describe(dataset))
    save_preview(args.out, dataset, args.seed)
    print(f"Wrote train.png and train.npz in {args.out}")


# Names that earlier releases had here still work.
from beyond.released import forward  # noqa: E402

forward("data", globals())

if __name__ == "__main__":
    exit_on_error(main)
