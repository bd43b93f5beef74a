"""The user's own images: a labelled folder, in which the majority has to be found."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from . import holdout, label_file, listing, pictures, values
from .base import (
    Choice,
    Dataset,
    InputError,
    Labels,
    Layout,
    Reading,
    Split,
    at_most,
    listed,
    refuse_all,
)
from .listing import Listing, Row

SIZES = (32, 64)
MAX_MEMORY = 4 * 2**30  # bytes of pixels: 1,398,101 images of 32 pixels, or 349,525 of 64


def thinned(counts: Tensor, pairing: Tensor, corr: float | str) -> Tensor:
    """How many images each pair keeps, so that the set has this strength."""
    if corr == "balanced":
        return counts.clamp(max=counts[counts > 0].min())
    is_usual = torch.arange(counts.shape[1]) == pairing[:, None]
    majority, minority = int(counts[is_usual].sum()), int(counts[~is_usual].sum())
    wanted = round(majority * (1 - float(corr)) / float(corr))
    if wanted > minority:
        raise InputError(
            f"the majority is {majority / (majority + minority):.2%} of the images already, and "
            f"--corr {corr} can only drop minority images. Raise it, or leave it out."
        )
    # Each rare pair shrinks in proportion. Rounding the running total keeps the sum exact.
    total = (counts * ~is_usual).flatten().cumsum(0) * wanted // max(minority, 1)
    return torch.where(is_usual, counts, total.diff(prepend=total.new_zeros(1)).view_as(counts))


def check_choice(choice: Choice) -> tuple[tuple[str, str], int]:
    if not Path(choice.dataset).is_dir():
        raise InputError(f"{choice.dataset} is neither a dataset's name nor a folder. Check it.")
    if not choice.attributes:
        raise InputError("a folder needs --attributes X1 X2: the two label columns to use.")
    first, second = map(label_file.column_name, choice.attributes)
    if len({first, second, "file_name", "split"}) < 4:
        raise InputError(
            "--attributes takes two different columns, other than file_name and split."
        )
    if choice.size not in (None, *SIZES):
        raise InputError(f"size {choice.size} is not supported. Use 32 or 64.")
    return (first, second), choice.size or SIZES[0]


def read_pixels(
    folder: Path, found: Listing, how: Reading, size: int, cache: Path | None
) -> pictures.Pictures:
    """Every fault is named at once. Rows that --skip-unreadable forgives leave the listing."""
    read = pictures.read([folder / row.file for row in found.rows], size, cache, how.reader == 1)
    rows = found.rows
    unreadable = found.missing + [
        f"{rows[i].where}: {rows[i].file} {fault}" for i, fault in read.faults.items()
    ]
    if how.skip_unreadable:
        refuse_all(found.problems)
    else:
        refuse_all(
            found.problems + unreadable,
            "--skip-unreadable goes on without such images." * bool(unreadable),
        )
    if unreadable:
        found.notes.append(f"warning: these images are skipped.\n{listed(unreadable)}")
        found.leave_out("unreadable", len(unreadable))
        kept = [i for i in range(len(rows)) if i not in read.faults]
        found.rows, read = [rows[i] for i in kept], replace(read, images=read.images[kept])
    if not found.rows:
        raise InputError(f"{folder} has no image left with both labels. Check its table.")
    if read.levels:
        found.notes.append(
            "Files of more than 8 bits: {:g} is black and {:g} is white".format(*read.levels)
        )
    return read


def name_values(
    found: Listing, attributes: tuple[str, str], bins: int | None
) -> list[tuple[str, ...]]:
    """Each attribute's values. The rows get ranges in place of numbers that --bins cuts."""
    columns, names, is_cut = [], [], False
    for i, attribute in enumerate(attributes):
        column = [row.values[i] for row in found.rows]
        cut = values.in_bins(column, bins) if bins else None
        column, ordered = cut or (column, tuple(sorted(set(column))))
        first_at: dict[str, str] = {}
        for value, row in zip(column, found.rows, strict=True):
            first_at.setdefault(value, row.where)
        values.check(attribute, first_at)
        found.notes += (
            [f"{attribute} is cut into: {', '.join(ordered)}"]
            if cut
            else values.doubts(attribute, ordered)
        )
        columns.append(column)
        names.append(ordered)
        is_cut |= bool(cut)
    if bins and not is_cut:
        raise InputError(
            f"--bins {bins} cuts neither attribute. It needs more than {bins} values, all numbers. "
            "--ignore leaves out others, such as NA."
        )
    found.rows = [
        replace(row, values=(a, b)) for row, a, b in zip(found.rows, *columns, strict=True)
    ]
    return names


def labels_of(rows: list[Row], layout: Layout) -> Labels:
    x1 = torch.tensor([layout.x1_names.index(row.values[0]) for row in rows])
    x2 = torch.tensor([layout.x2_names.index(row.values[1]) for row in rows])
    return Labels(x1, x2, torch.empty(len(rows), 0))


def source_of(
    folder: Path, rows: list[Row], stated: list[bool] | None, how: Reading, digest: str
) -> str:
    """A hash that changes when an image, a label or the split does."""
    held: list = stated or [None] * len(rows)
    if how.reader == 1:  # it knew an image by its length alone
        facts: list = [
            ((folder / r.file).stat().st_size, r.values, h) for r, h in zip(rows, held, strict=True)
        ]
    else:
        facts = [digest, *((r.values, r.group, h) for r, h in zip(rows, held, strict=True))]
    return f"folder {hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}"


def divide(
    found: Listing, layout: Layout, everything: Split, stated: list[bool] | None, how: Reading
) -> tuple[Tensor, Tensor]:
    """The rows to train on, and those to hold out."""
    groups = torch.arange(len(everything))
    if how.reader > 1:
        groups = holdout.groups_of(found.rows, everything.images)
    if n := len(groups) - len(groups.unique()):
        found.notes.append(
            f"{n} images are copies of another or share its group, and stay on its side"
        )
    held = holdout.a_fifth(layout, everything, groups) if stated is None else torch.tensor(stated)
    is_seen = held & torch.isin(groups, groups[~held])
    found.leave_out("held out, but with a copy or group in the training set", int(is_seen.sum()))
    return (~held).nonzero()[:, 0], (held & ~is_seen).nonzero()[:, 0]


def build(choice: Choice) -> Dataset:
    (attributes, size), folder, how = check_choice(choice), Path(choice.dataset), choice.reading
    found = listing.read(folder, attributes, how, MAX_MEMORY // (3 * size**2))
    if choice.swap:
        attributes = attributes[::-1]
        found.rows = [replace(row, values=row.values[::-1]) for row in found.rows]
    if found.rows and not found.problems:  # a wrong column is refused before any image is read
        name_values(Listing(found.rows), attributes, how.bins)
    read = read_pixels(folder, found, how, size, choice.data_dir / "cache")
    names1, names2 = name_values(found, attributes, how.bins)
    layout = Layout(attributes, names1, names2, (), channels=3, size=size, levels=read.levels)
    everything = Split(**vars(labels_of(found.rows, layout)), images=read.images)

    stated, notes = holdout.stated(found.rows, by_folders=how.reader > 1)
    found.notes += notes
    train, held = divide(found, layout, everything, stated, how)
    whole = everything[train]
    counts = layout.counts(whole)
    for name, total in zip(names1 + names2, [*counts.sum(1), *counts.sum(0)], strict=True):
        if total == 0:
            raise InputError(
                f"{found.rows[0].where}: no {name!r} row has the split train. Move some there."
            )
    pairing, kept = counts.argmax(1), whole
    if choice.corr != "natural":
        rng = torch.Generator().manual_seed(choice.seed)
        mask = at_most(thinned(counts, pairing, choice.corr), whole, rng)
        train, kept = train[mask], whole[mask]

    # --balance evens out what the user has for training: with no split given, the whole folder.
    have = layout.counts(everything if stated is None and choice.corr == "natural" else kept)
    layout = replace(layout, pairing=tuple(pairing.tolist()), have=tuple(have.flatten().tolist()))
    layout = replace(layout, source=source_of(folder, found.rows, stated, how, read.digest))
    found.notes += [f"Left out: {n} rows {reason}" for reason, n in found.left_out.items()]
    files = tuple(found.rows[i].file for i in train.tolist())
    return Dataset(layout, kept, whole, everything[held], files, tuple(found.notes))


def read_samples(folder: Path, layout: Layout) -> Split:
    """A labelled folder, such as --sample writes, with the values and the size of a dataset."""
    found = listing.read(folder, layout.attributes, Reading(), MAX_MEMORY // (3 * layout.size**2))
    for row in found.rows:
        for attribute, value, names in zip(
            layout.attributes, row.values, (layout.x1_names, layout.x2_names), strict=True
        ):
            if value not in names:
                found.problems.append(
                    f"{row.where}: the dataset has no {attribute} {value!r}. Check --dataset."
                )
    images = read_pixels(folder, found, Reading(), layout.size, None).images
    return Split(**vars(labels_of(found.rows, layout)), images=images[:, : layout.channels])
