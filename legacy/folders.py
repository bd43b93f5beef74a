"""A folder of images with the classes, the split and the pixels that formats 1 to 4 gave it."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import data
from support import pictures
from support.files import digest_of
from support.flags import column_name, tidy
from support.own import folder, holdout, listing
from support.own.splits import Row, says
from support.settings import Choice

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from scipy.spatial import KDTree
from torch import Tensor

IS_HELD = dict.fromkeys(("test", "testing", "validation", "valid", "val", "dev", "eval"), True)
IS_HELD |= {"train": False, "training": False}
KIND = r"(?:images?|imgs?|data|set|split|labels?|metadata|seg|\d+)"
SPLIT_NAME = re.compile(rf"(?:{KIND}[ _-])?({'|'.join(IS_HELD)})(?:[ _-]?{KIND})*")
IDENTITY = r"id|patient|subject|person|identity|participant|lesion|case|study|video|user|group"
a_fifth = partial(holdout.a_fifth, overshoot=False)


def split_named(name: str) -> str:
    match = SPLIT_NAME.fullmatch(name.casefold())
    return match[1] if match else ""


def stated(rows: list[Row], reader: int) -> list[bool] | None:
    has_several = len({row.table for row in rows}) > 1

    def split_of(row: Row) -> str:
        for column in ("split", "partition")[:reader]:
            if column in row.cells:
                return column_name(row.cells[column]).removesuffix(".0")
        table = Path(row.table)
        return (split_named(table.stem) or split_named(table.parent.name)) if has_several else ""

    if any(splits := list(map(split_of, rows))):
        return [IS_HELD.get(split, split in ("1", "2")) for split in splits]
    held = [
        any(IS_HELD.get(split_named(name)) for name in row.file.split("/")[:-1]) for row in rows
    ]
    return held if reader > 1 and any(held) else None


def square(image: Image.Image, size: int, reader: int) -> np.ndarray:
    """Formats 1 and 2 cropped it, over white. The first ignored profiles, and 16 bits were full."""
    if pictures.is_deep(image):
        getattr(image, "tag_v2", {}).pop(262, None)  # zero was black in every deep TIFF
    if reader == 3:
        return pictures.whole(image, size)
    if reader == 1:
        image.info.pop("icc_profile", None)
    shown = pictures.as_shown(image, pictures.FULL_RANGE if reader == 1 else None, ground="white")
    return np.asarray(ImageOps.fit(shown, (size, size), Image.Resampling.LANCZOS))


def copies(images: Tensor) -> holdout.Links:
    links = holdout.equal([image.numpy().tobytes() for image in images])
    rows = torch.tensor([i for i, first in links if i == first])
    small = [F.adaptive_avg_pool2d(images[block].float().mean(1), 4) for block in rows.split(1024)]
    points = torch.cat(small).flatten(1).numpy()
    _, nearest = KDTree(points).query(points, k=4, eps=1, distance_upper_bound=12.0)
    for i, k in zip(*np.nonzero(nearest < len(rows)), strict=True):
        a, b = int(rows[i]), int(rows[nearest[i, k]])
        y = images[[a, b]].float()
        if (y[0] - y[1]).square().mean() < 0.1**2 * y.var((2, 3)).mean():
            links.append((a, b))
    return links


def groups_of(
    rows: list[Row],
    images: Tensor,
    x1: Tensor,
    pair: Tensor,
    named: str | None,
    held: Tensor | None,
) -> tuple[Tensor, list[str]]:
    """Format 3's: a tie was kept if its groups were small, or if it was called an identity."""
    columns = dict.fromkeys(name for row in rows for name in row.cells)
    found = {name: [r.cells.get(name, "").removesuffix(".0") for r in rows] for name in columns}
    folders = [row.file.split("/")[:-1] for row in rows]
    for i in range(max(map(len, folders))):
        found[f"level {i + 1} of the folders"] = ["".join(names[i : i + 1]) for names in folders]
    starts = (re.match(r"(.*)[-_ ]|", row.file.rpartition("/")[2]) for row in rows)
    found["the start of the file names"] = [start[0] if start else "" for start in starts]
    n, links = len(rows), holdout.copies(images, turns=1, slack=1)
    groups, pairs = holdout.joined(links, n), len(pair.unique())

    def is_identity(name: str) -> bool:
        is_called_so = says(IDENTITY, name) or says(IDENTITY, found[name][0])
        return name == named or is_called_so and len(set(found[name])) > max(pairs, 5)

    names = [name for name in found if named in (None, name)]
    for name in sorted(names, key=lambda name: (not is_identity(name), -len(set(found[name])))):
        more = holdout.joined(links + (tied := holdout.equal(found[name])), n)
        ties_few = more.bincount().max() <= max(n / 20, int(groups.bincount().max()))
        if held is not None and held.any():
            ties_few &= torch.isin(more[held], more[~held]).float().mean() < 0.5
        if (name == named or more.bincount().max() <= n / 2) and (ties_few or is_identity(name)):
            groups, links = more, links + tied
    return groups, []


def read_format_3(how: Choice, found: listing.Listing, cache: Path) -> folder.Own:
    assert how.size
    if Path(how.dataset).is_dir():
        folder.name_classes(found, how)
        rules = pictures.Rules("whole", partial(square, reader=3))
        read = folder.read_pixels(found, how.size, how.skip_unreadable, cache, rules)
    else:
        with np.load(how.dataset) as file:
            y, labels = file["images"], (map(str, file[x].tolist()) for x in ("x1", "x2"))
            found.rows = [
                replace(r, values=(a, b)) for r, a, b in zip(found.rows, *labels, strict=True)
            ]
        folder.name_classes(found, how)
        images = torch.from_numpy(y.reshape(*y.shape[:3], -1)).permute(0, 3, 1, 2)
        images = F.interpolate(images, (how.size, how.size), mode="bilinear", antialias=True)
        images = images.expand(-1, 3, -1, -1)[[int(row.file) for row in found.rows]]
        read = pictures.Pictures(images, {}, (), digest_of([images]))
    return folder.divided(how, found, read, groups_of, a_fifth)


def read_folder(how: Choice, cache: Path, limit: int) -> folder.Own:
    assert how.attributes and how.size
    if how.reader == 4:  # even a counter that starts again in each folder tied its images
        return folder.by_rules(how, cache, partial(holdout.groups_of, is_no_tie=lambda *_: False))
    found = folder.listing_of(path := Path(how.dataset), how, limit)
    if how.reader == 3:
        return read_format_3(how, found, cache)
    found.rows, found.missing = (
        [row for row in rows if all(value and value not in how.ignore for value in row.values)]
        for rows in (found.rows, found.missing)
    )
    rules = pictures.Rules(
        f"reader{how.reader}",
        partial(square, reader=how.reader),
        lambda deep: pictures.span(float(np.min(deep)), float(np.max(deep))),
    )
    read = folder.read_pixels(found, how.size, how.skip_unreadable, cache, rules)
    rows, names = folder.with_bins(found, how)
    for i in 0, 1:
        if set(names[i]) == {row.values[i] for row in found.rows}:  # uncut, so sorted as text
            names[i] = tuple(sorted(names[i]))
    attributes = how.attributes
    if how.swap:
        attributes, names = attributes[::-1], names[::-1]
        rows = [replace(row, values=row.values[::-1]) for row in rows]
    x1, x2 = folder.indices(rows, names)

    keys = [tidy(row.cells.get(how.group, "")) if how.group else "" for row in rows]
    groups = torch.arange(len(rows))
    if how.reader > 1:
        groups = holdout.joined(holdout.equal(keys) + copies(read.images), len(rows))
    pair, split = x1 * len(names[1]) + x2, stated(rows, how.reader)
    if split:
        is_held = torch.tensor(split)
    elif len(groups.unique()) < len(rows):
        is_held = a_fifth(pair, groups)
    else:
        room = pair.bincount(minlength=len(names[0]) * len(names[1])).view(len(names[0]), -1) // 5
        is_held = data.at_most(room, data.Labels(x1, x2, x1), data.fixed_rng())

    sides: list = split or [None for _ in rows]
    each = list(zip(rows, keys, sides, strict=True))
    facts: list = [read.digest, *((row.values, key, held) for row, key, held in each)]
    if how.reader == 1:  # it knew an image by its length alone
        facts = [((path / row.file).stat().st_size, row.values, held) for row, _, held in each]
    return folder.Own(
        attributes=attributes,
        names=names,
        images=read.images,
        x1=x1,
        x2=x2,
        files=[row.file for row in rows],
        groups=groups,
        train=(~is_held).nonzero()[:, 0],
        held=(is_held & ~torch.isin(groups, groups[~is_held])).nonzero()[:, 0],
        has_split=split is not None,
        levels=read.levels,
        source=folder.source_of(facts),
        notes=tuple(found.notes),
    )
