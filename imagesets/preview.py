"""A training set, counted and pictured."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.utils import make_grid

from .base import Dataset, rank_within
from .files import refuse_to_overwrite
from .saving import save_npz, save_picture, to_picture

SHOWN = 30  # images of each x1


def warnings_of_gaps(dataset: Dataset) -> list[str]:
    """One that names the pairs with no training image, if there are any."""
    layout = dataset.layout
    empty = [layout.name(*pair) for pair in (layout.counts(dataset.train) == 0).nonzero().tolist()]
    if not empty:
        return []
    others = f" or {len(empty) - 5} other pairs" if len(empty) > 5 else ""
    return [
        f"warning: no training image shows {', '.join(empty[:5])}{others}. "
        "A model can only guess at such a pair, and it is scored as unseen."
    ]


def describe(dataset: Dataset) -> str:
    """The count of each pair, what m(x1) finds in them, and what a user should know of that."""
    layout, train = dataset.layout, dataset.train
    counts, majority = layout.counts(train), int(layout.is_majority(train).sum())
    table = [["", *layout.x2_names, "m(x1)"]]
    for name, row, usual in zip(layout.x1_names, counts.tolist(), layout.pairing, strict=True):
        table.append([name, *map(str, row), layout.x2_names[usual]])
    width = 2 + max(len(cell) for row in table for cell in row)
    lines = [
        *dataset.notes,
        "Training images by {} (rows) and {} (columns)".format(*layout.attributes),
        *("".join(cell.rjust(width) for cell in row) for row in table),
        f"{majority} majority, {len(train) - majority} minority; {len(dataset.held_out)} held out",
    ]
    lines += warnings_of_gaps(dataset)
    # m(x1) should put right a good part of what the commonest x2, as a blind guess, gets wrong.
    blind = int(counts.sum(0).max())
    if majority - blind < 0.25 * (len(train) - blind):
        lines.append(
            "warning: {} and {} are hardly correlated. ".format(*layout.attributes)
            + "An ordinary model (baselines.py --method naive) is likely to do better."
        )
    return "\n".join(lines)


def holds_a_preview(folder: Path) -> bool:
    try:
        with np.load(folder / "train.npz") as file, Image.open(folder / "train.png") as picture:
            side = file["images"].shape[1]
            return set(file) == {"images", "x1", "x2"} and picture.width == SHOWN * (side + 2) + 2
    except Exception:  # other people's files fail in many different ways
        return False


def save_preview(folder: Path, dataset: Dataset, seed: int) -> None:
    """A row of random images for each x1, so that the minority is as rare as it is in training."""
    if not holds_a_preview(folder):
        refuse_to_overwrite(folder, ["train.png", "train.npz"])
    train = dataset.train
    rows = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    shown = train[rows[rank_within(train.x1[rows]) < SHOWN]]
    cells = shown.images.new_zeros(dataset.layout.n1, SHOWN, *shown.images.shape[1:])
    cells[shown.x1, rank_within(shown.x1)] = shown.images
    folder.mkdir(parents=True, exist_ok=True)
    save_npz(folder / "train.npz", train)
    save_picture(folder / "train.png", to_picture(make_grid(cells.flatten(0, 1), SHOWN)))
