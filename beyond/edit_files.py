"""The editor's bookkeeping: which images it edits for a score or for a user, and their files."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import data
import metrics
from data import Dataset, Labels, Layout, Split, rank_within
from support import asking, files, pictures, settings
from support.commands import Command
from support.errors import InputError
from support.own.folder import list_npz
from support.own.index import is_image, walk
from support.pictures import Source
from support.show import labelled, legible, to_picture

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Edit = Callable[[Tensor, Labels], Tensor]  # images in [-1, 1], and the labels asked for
Paths = Annotated[tuple[Path, ...], lambda given: tuple(Path(p).expanduser() for p in given)]
SHOWN = 12  # columns of edits.png
KEPT, MOST = 0.6, 0.9  # the likeness of an edit that keeps its object, and the share that must


@dataclass(frozen=True)
class Options(settings.Options):
    images: Paths = ()  # with --sample: edit these files and folders, and not the training set's
    full_size: bool = True  # with --sample: write each edit at its source's size

    def __post_init__(self) -> None:
        if self.stage1:
            raise InputError("the editor has no stage I. Leave --stage1 out.")
        if self.images and not self.sample:
            raise InputError("--images is for editing. Add --sample RUN.")
        if self.images and (self.x1 is None or self.x2 is None or self.balance):
            raise InputError("--images takes --x1, what they show, and --x2, what they are to get.")


# ------------------------------------------------------------------------------------------------
# Edits of a dataset's own images


class Pool:
    """Images sorted by one label, to draw one with any given value."""

    def __init__(self, images: Split, label: Tensor, n: int) -> None:
        self.images, self.order = images, label.argsort(stable=True)
        self.count = label.bincount(minlength=n)
        self.start = self.count.cumsum(0) - self.count

    def draw(self, label: Tensor) -> Split:
        within = torch.rand(len(label), device=label.device) * self.count[label]
        return self.images[self.order[self.start[label] + within.long()]]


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
    """The sources' rows and the edits: each majority image in each other x2, `most` to a pair."""
    is_usual = torch.arange(layout.n2) == torch.tensor(layout.pairing)[:, None]  # (n1, n2)
    counts = layout.counts(images)[is_usual].clamp(max=most)[:, None] * ~is_usual
    asked = layout.asking_for(torch.repeat_interleave(counts.flatten()))
    rows = sources_for(asked, images, layout, seed)
    if len(asked) == 0:
        return rows, Split(**vars(asked), images=images.images[rows])
    return rows, edited(edit, images.images[rows], asked, seed, device)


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
    columns = [layout.words(1)[x2] for x2 in edits.x2[rows]]
    title = f"The {legible(layout.attributes)[1]} asked for:"
    return labelled(cells, ["source", "edit", "real"], columns, title)


def outlines_alike(before: Tensor, after: Tensor) -> Tensor:
    """For each image, from 0 to 1: how far its edges lie as they did, whatever their contrast."""

    def edges(images: Tensor) -> Tensor:  # at 16 pixels, where noise and small marks hardly show
        y = F.adaptive_avg_pool2d(images.float().mean(1), 16)
        return torch.cat([y.diff(dim=1).flatten(1), y.diff(dim=2).flatten(1)], dim=1)

    return F.cosine_similarity(edges(before), edges(after)).abs()


def objects_lost(sources: Tensor, edits: Tensor) -> str | None:
    """What to tell the user, if too many edits no longer show their source."""
    is_kept = (outlines_alike(sources, edits) >= KEPT) | (sources.float().std((2, 3)).amax(1) < 2)
    if len(is_kept) == 0 or is_kept.float().mean() >= MOST:
        return None
    return (
        f"the editor cannot do this job: {1 - is_kept.float().mean():.0%} of its edits lose their "
        "source's outlines. It changes colour, light and texture, and no more. See edits.png."
    )


def draw(run: Any, dataset: Dataset) -> tuple[Split, Split]:
    """The judge gets edits of held-out images, and the downstream test edits of training images."""
    layout, s, edit = dataset.layout, run.s, run.model.edit
    majority = dataset.train[layout.is_majority(dataset.train)].to(run.device)
    run.model.majority = Pool(majority, majority.x1, layout.n1)  # for grid.png, if it did not train
    most = max(1, s.samples // (layout.n1 * (layout.n2 - 1)))
    held_rows, held = edits_of(edit, dataset.held_out, layout, most, s.seed, run.device)
    rows, edits = edits_of(edit, dataset.train, layout, most, s.seed, run.device)
    sources = dataset.train.images[rows]
    shown = (dataset.held_out.images[held_rows], held) if len(held) else (sources, edits)
    files.save_picture(run.folder / "edits.png", before_and_after(*shown, dataset))
    if fault := objects_lost(sources, edits.images):
        print(f"warning: {fault}")
    if dataset.files:  # the verdict is on the files that --balance writes, read as a set is read
        originals = originals_of(s.dataset, [dataset.files[row] for row in rows.tolist()])
        written = at_full_size(originals, sources, edits.images, layout, most=8 * layout.size)
        squares = np.stack([pictures.whole(picture, layout.size) for picture in written])
        edits = replace(edits, images=torch.from_numpy(squares).permute(0, 3, 1, 2))
    files.save_samples(run.folder / "training-edits.npz", edits)
    return held, edits


# ------------------------------------------------------------------------------------------------
# --sample


def enlarged(original: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """A uint8 image of any size, with the change that was made to its small square."""
    result = torch.empty_like(original)
    for i, change in enumerate(after.float() - before):  # a photo's floats would fill the memory
        change = F.interpolate(change[None, None], original.shape[1:], mode="bicubic")[0, 0]
        result[i] = change.add_(original[i]).round_().clamp_(0, 255)
    return result


def originals_of(dataset: str, names: list[str]) -> list[Source]:
    path = Path(dataset)
    return list(map(path.joinpath if path.is_dir() else list_npz(path, sys.maxsize).source, names))


def at_full_size(
    originals: Sequence[Source], before: Tensor, after: Tensor, layout: Layout, most: int = 0
) -> Iterator[Image.Image]:
    """`most` limits the sides, for a caller that shrinks the pictures anyway."""
    for source, *squares in zip(originals, before, after, strict=True):
        with pictures.opened(source) as file:
            if most:
                file.draft(None, (most, most))
            picture = pictures.as_shown(file, layout.levels or pictures.FULL_RANGE)
        picture.thumbnail((most, most) if most else picture.size)
        pixels = np.array(picture.convert("L") if layout.channels == 1 else picture)
        original = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
        yield to_picture(enlarged(original, *squares))


def own_files(given: tuple[Path, ...], layout: Layout) -> tuple[list[Path], Tensor]:
    """The files that --images names, and their squares."""
    paths = []
    for path in given:
        found = [path / name for name in walk(path) if is_image(name)] if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no images. Check the path.")
        paths += found
    rules = pictures.Rules("own", pictures.whole, lambda _: layout.levels or pictures.FULL_RANGE)
    images = pictures.read_all(paths, layout.size, None, rules)
    return paths, images if layout.channels == 3 else images.float().mean(1, True).round().byte()


def write_edits(command: Command, model: Any, device: torch.device, out: Path, seed: int) -> None:
    options, layout, s = command.options, model.layout, command.settings
    if options.images:
        if "samples" in command.given:
            raise InputError("--images edits each file once. Leave --samples out.")
        paths, sources = own_files(options.images, layout)
        originals: Sequence[Source] = paths
        asked = asking.request(layout, options.x1, options.x2, len(paths), only_rare=True)
        names = [path.name if path.is_absolute() else str(path) for path in paths]
    else:
        asked = metrics.TASK.wanted(command, layout, only_rare=True)
        record = {"settings": asdict(s), "source": layout.source}
        dataset = metrics.TASK.dataset_of(command.folder, record, options.data_dir)
        rows = sources_for(asked, dataset.train, layout, seed)
        names = [dataset.files[row] if dataset.files else f"train[{row}]" for row in rows.tolist()]
        originals = originals_of(s.dataset, names) if dataset.files else []
        sources = dataset.train.images[rows]
    edits = edited(model.edit, sources, asked, seed, device).images
    if (fault := objects_lost(sources, edits)) and not options.anyway:
        raise InputError(f"{fault} --anyway writes them.")
    column = "source_file" if "source" in layout.attributes else "source"
    cells = (
        row | {column: n} for row, n in zip(asking.cells_of(asked, layout), names, strict=True)
    )
    is_full = originals and options.full_size
    images = at_full_size(originals, sources, edits, layout) if is_full else map(to_picture, edits)
    files.write_folder(out, zip(images, cells, strict=True))


class Task(metrics.Task):
    FILES = [*metrics.Task.FILES, "edits.png", "training-edits.npz"]

    def draw(self, run: Any, dataset: Dataset) -> tuple[Split, Split]:
        return draw(run, dataset)

    def write_samples(self, command: Command, model: Any, device: torch.device) -> None:
        with files.samples_folder(command.options.out, command.given.get("seed")) as (out, seed):
            write_edits(command, model, device, out, seed)
