"""The user's own images, in a folder or an .npz, as tensors with a held-out part."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from support import pictures, runs
from support.errors import InputError, listed, refuse_all
from support.flags import core, tidy
from support.own import holdout, listing, splits, values
from support.own.listing import Listing
from support.settings import READER, Choice, Reading, short_hash

import numpy as np
import torch
from torch import Tensor

MAX_MEMORY = 4 * 2**30  # bytes of pixels: 1,398,101 images of 32 pixels, or 87,381 of 128
Names = list[tuple[str, ...]]  # of each attribute's values


@dataclass(frozen=True)
class Own:
    attributes: tuple[str, str]
    names: Names
    images: Tensor  # (N, 3, size, size) uint8
    x1: Tensor
    x2: Tensor
    files: list[str]
    groups: Tensor  # images of one number belong together
    train: Tensor  # the rows to train on
    held: Tensor  # and those to score
    has_split: bool  # of the user's own
    levels: tuple[float, ...]
    source: str  # a hash that changes when an image, a label or the split does
    notes: tuple[str, ...]
    tables: list[str] = field(default_factory=list)  # that gave the labels
    digest: str = ""  # of the files, unless an earlier format's rules made their pixels


def limit(size: int) -> int:
    return MAX_MEMORY // (3 * size**2)


def list_npz(path: Path, limit: int) -> Listing:
    try:
        with np.load(path) as file:
            if file.zip.getinfo("images.npy").file_size > MAX_MEMORY:
                raise ValueError(f"its images take more than {MAX_MEMORY >> 30} GiB")
            images, x1, x2 = file["images"], file["x1"], file["x2"]
    except Exception as error:  # missing, cut short, another format, or other names
        raise InputError(
            f"{path} could not be read ({error}). "
            "Write it with numpy.savez(path, images=..., x1=..., x2=...)."
        ) from error
    if images.ndim < 3 or images.size == 0 or len(images) > limit:
        raise InputError(f"{path}: images is {images.shape}. Save 1 to {limit:,} as N × H × W × C.")
    for name, x in ("x1", x1), ("x2", x2):
        if x.size != len(images):
            raise InputError(f"{path}: {name} does not fit the images. Save one label for each.")
    labels = zip(*(map(tidy, x.ravel().astype(str).tolist()) for x in (x1, x2)), strict=True)
    rows = [splits.Row(str(path), str(i), pair, {}, "") for i, pair in enumerate(labels)]
    return Listing(lambda file: images[int(file)], rows)


def listing_of(path: Path, how: Reading, limit: int) -> Listing:
    return listing.read(path, how, limit) if path.is_dir() else list_npz(path, limit)


def name_classes(found: Listing, how: Choice) -> None:
    """The rows get their classes' own names. Those that name none leave the listing."""
    assert how.attributes
    rows = found.rows + found.missing
    cells = {core(value) for row in rows for value in row.values}
    for value in *how.ignore, *how.classes:
        if core(value) not in cells:
            raise InputError(f"no row has the label {value!r}. Check its spelling.")
    columns = [[row.values[i] for row in rows] for i in (0, 1)]
    first, second = map(values.classes, how.attributes, columns, (how, how))
    for attribute, column, named in zip(how.attributes, columns, (first, second), strict=True):
        if how.reader > 3:  # an older run's classes stand
            values.question(attribute, column, named, how)
        if merged := [f"{a!r} as {b!r}" for a, b in named.items() if b not in (a, None)]:
            found.notes.append(f"Classes: {attribute} reads {', '.join(merged)}")

    def renamed(rows: list[splits.Row]) -> list[splits.Row]:
        kept = []
        for row in rows:
            if (x1 := first[row.values[0]]) and (x2 := second[row.values[1]]):
                kept.append(replace(row, values=(x1, x2)))
            else:
                cell = row.values[bool(x1)]
                found.left_out[f"with the label {cell!r}" if cell else "with an empty label"] += 1
        return kept

    found.rows, found.missing = renamed(found.rows), renamed(found.missing)


def read_pixels(
    found: Listing, size: int, skip: bool, cache: Path | None, rules: pictures.Rules
) -> pictures.Pictures:
    """Every fault is named at once. Rows that `skip` forgives leave the listing."""
    rows = found.rows
    read = pictures.read([found.source(row.file) for row in rows], size, cache, rules)
    unreadable = [f"{row.where}: {row.file} {pictures.MISSING}" for row in found.missing]
    unreadable += [f"{rows[i].where}: {rows[i].file} {fault}" for i, fault in read.faults.items()]
    remedy = "--skip-unreadable goes on without such images." if unreadable and not skip else ""
    refuse_all(found.problems + ([] if skip else unreadable), remedy)
    if unreadable:
        found.notes.append(f"warning: these images are skipped.\n{listed(unreadable)}")
        kept = [i for i in range(len(rows)) if i not in read.faults]
        found.rows, read = [rows[i] for i in kept], replace(read, images=read.images[kept])
    if read.levels:
        found.notes.append("Beyond 8 bits, {:g} is black and {:g} is white".format(*read.levels))
    return read


def with_bins(found: Listing, how: Choice) -> tuple[list[splits.Row], Names]:
    """The rows, with ranges in place of the numbers that --bins cuts, and the names in order."""
    assert how.attributes
    if not found.rows:
        raise InputError(f"{how.dataset} has no image left with both labels. Check its table.")
    columns = [[row.values[i] for row in found.rows] for i in (0, 1)]
    cuts = [values.in_bins(column, how.bins) if how.bins else None for column in columns]
    if how.bins and not any(cuts):
        raise InputError(f"--bins {how.bins} cuts neither attribute. It needs more numbers.")
    both = [cut or (c, values.in_order(set(c))) for c, cut in zip(columns, cuts, strict=True)]
    for attribute, (_, names) in zip(how.attributes, both, strict=True):
        values.check(attribute, names)
    labelled = zip(found.rows, both[0][0], both[1][0], strict=True)
    return [replace(row, values=(a, b)) for row, a, b in labelled], [both[0][1], both[1][1]]


def indices(rows: list[splits.Row], names: Names) -> list[Tensor]:
    return [torch.tensor([names[i].index(row.values[i]) for row in rows]) for i in (0, 1)]


def read(how: Choice, cache: Path) -> Own:
    path, size, attributes = Path(how.dataset), how.size or 32, how.attributes or ("x1", "x2")
    if not path.exists():
        raise InputError(f"{path} is neither a dataset's name nor a folder. Check it.")
    if path.is_dir() and not how.attributes:
        raise InputError("a folder needs --attributes X1 X2: the two label columns to use.")
    how = replace(how, attributes=attributes)
    if how.reader < READER:
        return runs.older().read_folder(how, cache, limit(size))
    return by_rules(how, cache, holdout.groups_of)


def by_rules(how: Choice, cache: Path, groups_of: Callable) -> Own:
    path, size = Path(how.dataset), how.size or 32
    found = listing_of(path, how, limit(size))
    try:
        name_classes(found, how)
        if not found.problems and not found.missing:  # what these refuse need not be decoded
            with_bins(found, how)
            splits.stated(found.rows, how.split)
    except InputError as error:
        table = found.rows[0].where.partition(", row ")[0] if found.rows else path
        raise InputError(f"{table}: {error}") from None
    read = read_pixels(found, size, how.skip_unreadable, cache, pictures.WHOLE)
    if len(read.images) and (top := int(read.images.max())) < 16:
        raise InputError(f"{path}: its pixels only reach {top} of 255. Scale them to that range.")
    own = divided(how, found, read, groups_of, holdout.a_fifth)
    digest = (
        pictures.digest_of([found.source(f) for f in own.files]) if read.faults else read.digest
    )
    return replace(own, tables=sorted({row.table for row in found.rows} - {""}), digest=digest)


def divided(
    how: Choice, found: Listing, read: pictures.Pictures, groups_of: Callable, a_fifth: Callable
) -> Own:
    """Into the images to train on and those to score."""
    assert how.attributes
    (rows, names), attributes = with_bins(found, how), how.attributes
    x1, x2 = indices(rows, names)
    if how.reader == READER and len({row.values for row in rows}) == len(names[1]) > len(names[0]):
        raise InputError(
            f"no {attributes[1]} occurs with more than one {attributes[0]}, so the second "
            f"holds the first, as in {rows[0].file}. Give each values of its own, in a table."
        )
    stated, note = splits.stated(found.rows, how.split)
    pair, held = x1 * len(names[1]) + x2, None if stated is None else torch.tensor(stated)
    groups, by = groups_of(rows, read.images, x1, pair, how.group, held)
    is_held = a_fifth(pair, groups) if held is None else held
    is_seen = is_held & torch.isin(groups, groups[~is_held])
    for attribute, x, own in zip(attributes, (x1, x2), names, strict=True):
        if lost := set(range(len(own))) - set(x[~is_held].tolist()):
            raise InputError(
                f"every image whose {attribute} is {own[min(lost)]!r} is held out. {note}. If that "
                "names a version of the set, and no class, give the attributes with --labels."
            )

    tied = "held out, but tied to a training image. --group none undoes each tie but likeness"
    found.left_out[tied] = int(is_seen.sum())
    notes = [*found.notes, note]
    notes += [f"Kept on one side: images that share {', '.join(by)}"] if by else []
    notes += [f"Left out: {n} rows {why}" for why, n in found.left_out.items() if n]
    facts = [read.digest, [row.values for row in rows], is_held.tolist(), is_seen.tolist()]
    if how.swap:
        attributes, names, x1, x2 = attributes[::-1], names[::-1], x2, x1
    return Own(
        attributes=attributes,
        names=names,
        images=read.images,
        x1=x1,
        x2=x2,
        files=[row.file for row in rows],
        groups=groups,
        train=(~is_held).nonzero()[:, 0],
        held=(is_held & ~is_seen).nonzero()[:, 0],
        has_split=stated is not None,
        levels=read.levels,
        source=source_of(facts),
        notes=tuple(notes),
    )


def source_of(facts: list) -> str:
    return f"folder {short_hash(facts, 16)}"
