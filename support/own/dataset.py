"""The user's own images as a dataset, in which the majority has to be found, and as samples."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from support import pictures
from support.errors import InputError
from support.flags import core
from support.own import folder, stored
from support.settings import Choice, Reading

import numpy as np
import torch
from torch import Tensor


def thinned(counts: Tensor, pairing: Tensor, choice: Choice) -> Tensor:
    """How many images each pair keeps, so that the set has this strength."""
    if choice.corr == "balanced":
        return counts.clamp(max=counts[counts > 0].min())
    is_usual = torch.arange(counts.shape[1]) == pairing[:, None]
    majority, minority = int(counts[is_usual].sum()), int(counts[~is_usual].sum())
    corr = float(choice.corr or 0)
    wanted = round(majority * (1 - corr) / corr)
    if wanted > minority:
        raise InputError(
            f"the majority is {majority / (majority + minority):.2%} of the images already, and "
            f"--corr {corr} can only drop minority images. Raise it, or leave it out."
        )
    # Each rare pair shrinks in proportion. Rounding the running total keeps the sum exact.
    total = (counts * ~is_usual).flatten().cumsum(0) * wanted // max(minority, 1)
    return torch.where(is_usual, counts, total.diff(prepend=total.new_zeros(1)).view_as(counts))


def load(choice: Choice, data_dir: Path, rng: torch.Generator, run: Path | None, data: Any) -> Any:
    """A data.Dataset. It is handed data.py, for its types."""
    cache = data_dir / "cache"
    own = (run and stored.read(run, choice, cache)) or folder.read(choice, cache)
    everything = data.Split(own.x1, own.x2, torch.empty(len(own.x1), 0), own.images)
    size = own.images.shape[-1]
    layout = data.Layout(own.attributes, own.names[0], own.names[1], (), channels=3, size=size)
    layout = replace(layout, source=own.source, levels=own.levels)
    train, whole = own.train, everything[own.train]
    pairing = layout.counts(whole).argmax(1)  # each x1's commonest x2
    if choice.corr != "natural":
        train = train[data.at_most(thinned(layout.counts(whole), pairing, choice), whole, rng)]
    # --balance evens out what the user has for training: with no split given, the whole folder.
    is_whole = not own.has_split and choice.corr == "natural"
    have = layout.counts(everything if is_whole else everything[train]).flatten()
    return data.Dataset(
        replace(layout, pairing=tuple(pairing.tolist()), have=tuple(have.tolist())),
        train=everything[train],
        oracle_train=whole,
        held_out=everything[own.held],
        files=tuple(own.files[i] for i in train.tolist()),
        notes=own.notes,
        groups=own.groups[own.held],
        listed=stored.as_text(own, choice),
    )


def read_samples(path: Path, layout: Any, is_indexed: bool) -> list[Tensor]:
    """Anyone's images, x1 and x2, with a dataset's own values and shape.

    An .npz that `is_indexed` is as a run saves one. Any other is read as the user's own set is.
    """
    names, shape = [layout.x1_names, layout.x2_names], (layout.channels, layout.size, layout.size)
    found = folder.listing_of(path, Reading(layout.attributes), folder.limit(layout.size))
    cells = [{row.values[i] for row in found.rows} for i in (0, 1)]
    words = [dict(zip(layout.words(i), names[i], strict=True)) for i in (0, 1)]  # such as colours
    known = [
        words[i] | {core(n): n for n in own} | {n: n for n in own} for i, own in enumerate(names)
    ]
    are_names = all(core(cell) in known[i] for i in (0, 1) for cell in cells[i])
    if path.is_file() and (is_indexed or not are_names):
        known = [{core(str(i)): name for i, name in enumerate(own)} for own in names]
    for i in 0, 1:
        if odd := [cell for cell in cells[i] if not {cell, core(cell)} & known[i].keys()]:
            raise InputError(f"{path}: x{i + 1} does not fit. The dataset has no {min(odd)!r}.")
    for at, row in enumerate(found.rows):
        x1, x2 = (k.get(v) or k[core(v)] for k, v in zip(known, row.values, strict=True))
        found.rows[at] = replace(row, values=(x1, x2))
    if is_indexed and path.is_file():
        y = np.stack([np.atleast_3d(np.asarray(found.source(row.file))) for row in found.rows])
        if y.shape[1:] != (wanted := (*shape[1:], shape[0])) or y.dtype != np.uint8:
            raise InputError(f"{path} has {y.dtype} {y.shape}. Save N × H × W × C: uint8 {wanted}.")
        return [torch.from_numpy(y).permute(0, 3, 1, 2), *folder.indices(found.rows, names)]
    images = folder.read_pixels(found, shape[1], False, None, pictures.WHOLE).images
    return [images[:, : shape[0]], *folder.indices(found.rows, names)]
