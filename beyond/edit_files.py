"""The editor's bookkeeping: which images it edits for a score or for a user, and their files."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import data
import metrics
from data import Dataset, InputError, Labels, Layout, Split
from imagesets import pictures
from imagesets.asking import wanted
from imagesets.base import rank_within, refuse_all
from imagesets.index import is_image, walk
from imagesets.saving import cells_of, save_picture, to_picture, write_folder
from records.grid import labelled
from records.results import dataset_of, recorded_verdict
from records.run import place

Edit = Callable[[Tensor, Labels], Tensor]  # images in [-1, 1], and the labels asked for
SHOWN = 12  # columns of edits.png


@dataclass(frozen=True)
class Files:
    images: tuple[Path, ...] = ()  # the user's own, in place of the training set's
    full_size: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--images", nargs="+", type=Path, help="with --sample: edit these files and folders")
    add("--full-size", action="store_true", help="with --sample: keep each source's resolution")


def read(parser: argparse.ArgumentParser, argv: list[str] | None) -> Files:
    args = parser.parse_args(argv)
    if (args.images or args.full_size) and not args.sample:
        raise InputError("--images and --full-size choose what --sample edits. Add --sample RUN.")
    if args.images and (args.x1 is None or args.x2 is None or args.balance or args.samples):
        raise InputError(
            "--images takes --x1, what they show, and --x2, what they are to get. "
            "It takes no --balance or --samples."
        )
    return Files(tuple(args.images or ()), args.full_size)


# ------------------------------------------------------------------------------------------------
# Edits of a dataset's own images


@torch.no_grad()
def edited(edit: Edit, sources: Tensor, asked: Labels, seed: int, device: torch.device) -> Split:
    """uint8 images, each edited to have its row's labels."""
    blocks = iter(sources.split(250))  # as generate cuts the labels
    return metrics.generate(
        lambda x: edit(data.to_float(next(blocks).to(device)), x), asked, seed, device
    )


def sources_for(asked: Labels, images: Split, layout: Layout, seed: int) -> Tensor:
    """A row of `images` for each label: a majority image of its x1. None recurs before it must."""
    rows, rng = torch.zeros_like(asked.x1), torch.Generator().manual_seed(seed)
    turn = rank_within(layout.pair(asked))
    for x1 in asked.x1.unique():
        own = (layout.is_majority(images) & (images.x1 == x1)).nonzero()[:, 0]
        own, wants = own[torch.randperm(len(own), generator=rng)], asked.x1 == x1
        rows[wants] = own[turn[wants] % len(own)]
    return rows


def edits_of(
    edit: Edit, images: Split, layout: Layout, most: int, seed: int, device: torch.device
) -> tuple[Tensor, Split]:
    """The sources and the edits: each majority image in each other x2, `most` to a pair."""
    is_usual = torch.arange(layout.n2) == torch.tensor(layout.pairing)[:, None]  # (n1, n2)
    counts = layout.counts(images)[is_usual].clamp(max=most)[:, None] * ~is_usual
    asked = data.asking_for(layout, torch.repeat_interleave(counts.flatten()))
    sources = images.images[sources_for(asked, images, layout, seed)]
    if len(asked) == 0:
        return sources, Split(**vars(asked), images=sources)
    return sources, edited(edit, sources, asked, seed, device)


def before_and_after(sources: Tensor, edits: Split, dataset: Dataset) -> Image.Image:
    """Sources above their edits, and below them a real training image of the same pair."""
    layout, train = dataset.layout, dataset.train
    pair = layout.pair(edits)
    shuffled = torch.randperm(len(edits), generator=torch.Generator().manual_seed(0))
    rows = shuffled[rank_within(pair[shuffled]).argsort(stable=True)[:SHOWN]]
    rows = rows[pair[rows].argsort(stable=True)]
    real = torch.full_like(sources[rows], 255)  # white where a pair has no more
    for i, (wish, turn) in enumerate(zip(pair[rows], rank_within(pair[rows]), strict=True)):
        if turn < len(found := train.images[layout.pair(train) == wish]):
            real[i] = found[turn]
    cells = torch.stack([sources[rows], edits.images[rows], real])
    columns = [layout.x2_names[x2] for x2 in edits.x2[rows]]
    return labelled(
        cells, ["source", "edit", "real"], columns, f"The {layout.attributes[1]} asked for:"
    )


def score(run: metrics.Run, edit: Edit) -> None:
    """The judge gets edits of held-out images, and the downstream test edits of training images."""
    if run.is_finished:
        return run.score()
    dataset, layout, s = run.dataset, run.dataset.layout, run.s
    most = max(1, s.samples // (layout.n1 * (layout.n2 - 1)))
    sources, held_out = edits_of(edit, dataset.held_out, layout, most, s.seed, run.device)
    shown = (
        (sources, held_out)
        if len(held_out)
        else edits_of(edit, dataset.train, layout, most, s.seed, run.device)
    )
    save_picture(run.folder / "edits.png", before_and_after(*shown, dataset))
    _, for_training = edits_of(edit, dataset.train, layout, most, s.seed, run.device)
    data.save_npz(run.folder / "training-edits.npz", for_training)
    run.score(samples=held_out)


# ------------------------------------------------------------------------------------------------
# --sample


def at_any_size(model: Any, y: Tensor, x: Labels) -> Tensor:
    """Whole pictures are edited at the training scale, and the change is enlarged onto them."""
    scale = model.layout.size / min(y.shape[2:])
    if scale == 1:
        return model.edit(y, x)
    small = F.interpolate(
        y, [round(side * scale) for side in y.shape[2:]], mode="bilinear", antialias=True
    )
    return y + F.interpolate(model.edit(small, x) - small, y.shape[2:], mode="bicubic")


@torch.no_grad()
def at_full_size(model: Any, path: Path, x: Labels) -> Image.Image:
    with pictures.opened(path) as file:
        picture = pictures.as_shown(file, model.layout.levels or pictures.FULL_RANGE)
    pixels = np.array(picture.convert("L") if model.layout.channels == 1 else picture)
    y = data.to_float(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1))[None]
    device = model.m.device
    return to_picture(data.to_uint8(at_any_size(model, y.to(device), x.to(device)))[0].cpu())


def own_files(given: tuple[Path, ...], layout: Layout) -> tuple[list[Path], Tensor]:
    """The files that --images names, and their squares."""
    paths = []
    for path in given:
        found = [path / name for name in walk(path) if is_image(name)] if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no images. Check the path.")
        paths += found
    read = pictures.read(paths, layout.size, levels=layout.levels or pictures.FULL_RANGE)
    refuse_all([f"{paths[i]} {fault}" for i, fault in read.faults.items()])
    images = (
        read.images
        if layout.channels == 3
        else read.images.float().mean(1, keepdim=True).round().byte()
    )
    return paths, images


def training_files(command: metrics.Command, asked: Labels, seed: int) -> tuple[list[str], Tensor]:
    """A training image for each label, and its name: a path in the folder, or else its row."""
    record = {"settings": asdict(command.settings), "source": command.layout.source}
    dataset = dataset_of(command.folder, record, command.data_dir)
    rows = sources_for(asked, dataset.train, dataset.layout, seed)
    names = [dataset.files[row] if dataset.files else f"train[{row}]" for row in rows.tolist()]
    return names, dataset.train.images[rows]


def write_edits(command: metrics.Command, files: Files, model: Any) -> None:
    assert command.sample and command.start
    drawing, layout, name = command.sample, command.layout, command.settings.dataset
    if files.images:
        paths, sources = own_files(files.images, layout)
        names, asked = (
            list(map(str, paths)),
            data.request(layout, drawing.x1, drawing.x2, len(paths)),
        )
        if layout.is_majority(asked).any():
            raise InputError(
                f"--x2 {drawing.x2} is what {drawing.x1} usually has. The editor takes such images "
                "and gives them another value. Name that one."
            )
    elif files.full_size and name in data.DATASETS:
        raise InputError(f"{name} has no larger images. Give --images, or leave --full-size out.")
    else:
        asked = wanted(layout, drawing.x1, drawing.x2, drawing.n, drawing.balance)
        names, sources = training_files(command, asked, drawing.seed)
        paths = [Path(name, file) for file in names]
    out = data.empty_folder(drawing.out)
    place(model.eval(), command.device, command.start["weights"])

    def results() -> Iterator[Image.Image]:
        if files.full_size:
            torch.manual_seed(drawing.seed)
            return (at_full_size(model, path, asked[i : i + 1]) for i, path in enumerate(paths))
        return map(
            to_picture, edited(model.edit, sources, asked, drawing.seed, command.device).images
        )

    column = "source_file" if "source" in layout.attributes else "source"
    rows = (cells | {column: n} for cells, n in zip(cells_of(asked, layout), names, strict=True))
    write_folder(out, zip(results(), rows, strict=True))
    print(f"Wrote {len(asked)} images and metadata.jsonl in {out}")
    if drawing.balance:
        print(recorded_verdict(command.folder))
