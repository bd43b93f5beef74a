"""The user's own images: a folder with a label file, in which the majority has to be found."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from . import label_file, pictures
from .base import Choice, Dataset, InputError, Labels, Layout, Split, at_most, fixed_rng

SIZES = (32, 64)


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


def build(choice: Choice) -> Dataset:
    attributes, size = check_choice(choice)
    path = label_file.find(Path(choice.dataset))
    by_file = label_file.read(path, attributes)
    files = sorted(by_file, key=str)  # so that the order of the rows changes nothing
    rows = [by_file[file] for file in files]
    names1, names2 = (tuple(sorted({row.values[i] for row in rows})) for i in (0, 1))
    x1, x2 = torch.tensor([(names1.index(r.values[0]), names2.index(r.values[1])) for r in rows]).T
    labels = Labels(x1, x2, torch.empty(len(rows), 0))
    layout = Layout(attributes, names1, names2, pairing=(), channels=3, size=size)

    has_split = rows[0].held_out is not None
    held = torch.tensor([bool(row.held_out) for row in rows])
    if not has_split:
        held = at_most(layout.counts(labels) // 5, labels, fixed_rng())
    counts = layout.counts(labels[~held])
    for name, total in zip(names1 + names2, [*counts.sum(1), *counts.sum(0)], strict=True):
        if total == 0:
            raise InputError(f"{path}: no {name!r} row has the split train. Move some there.")
    pairing = counts.argmax(1)
    limits = None if choice.corr == "natural" else thinned(counts, pairing, choice.corr)

    order, n = held.argsort(stable=True), int(counts.sum())  # so both parts are views of one tensor
    named = {files[i]: f"{path}, row {rows[i].number}: {rows[i].name}" for i in order.tolist()}
    everything = Split(**vars(labels[order]), images=pictures.read_all(named, size))
    train = everything[:n]
    if limits is not None:
        train = train[at_most(limits, train, torch.Generator().manual_seed(choice.seed))]

    # --balance evens out what the user has for training: without a split column, the whole folder.
    have = layout.counts(train if has_split or limits is not None else labels).flatten().tolist()
    listing = [
        (file.stat().st_size, r.values, r.held_out) for file, r in zip(files, rows, strict=True)
    ]
    source = f"folder {hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]}"
    layout = replace(layout, pairing=tuple(pairing.tolist()), have=tuple(have), source=source)
    return Dataset(layout, train, oracle_train=everything[:n], held_out=everything[n:])
