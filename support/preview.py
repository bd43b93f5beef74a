"""What a user is told and shown of a data.Dataset, before anything is trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support import files, flags, show
from support.settings import Choice

import numpy as np
import torch
from PIL import Image
from torch import Tensor

SHOWN = 30  # images of each x1
TOO_FEW = 40  # held-out images of the rare pairs together, below which there is no verdict


def gaps(dataset: Any) -> list[str]:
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


def cramers_v(counts: Tensor) -> float:
    """How strongly two attributes go together, from 0 to 1, less what chance gives a small set."""
    n, (rows, columns) = int(counts.sum()), counts.shape
    expected = counts.sum(1, keepdim=True) * counts.sum(0) / n
    chi_square = float(((counts - expected).square() / expected).nansum())
    return math.sqrt(max(chi_square - (rows - 1) * (columns - 1), 0) / n / (min(rows, columns) - 1))


def describe(dataset: Any) -> str:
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
    lines += gaps(dataset)
    for i, names in enumerate((layout.x1_names, layout.x2_names)):
        key = [f"{a} is {b}" for a, b in zip(layout.words(i), names, strict=True) if a[0] == "#"]
        lines += [f"In pictures, {', '.join(key)}"] * bool(key)
    n = int((~layout.is_majority(dataset.held_out)).sum())
    if dataset.files and n < TOO_FEW:
        lines.append(
            f"warning: a run cannot tell whether its images help, since only {n} rare images are "
            f"held out. That takes {TOO_FEW}: {5 * TOO_FEW} in all, or a test split of your own."
        )
    if cramers_v(counts) < 0.2:
        lines.append(
            "warning: {} and {} are hardly correlated. ".format(*layout.attributes)
            + "An ordinary model, such as the naive baseline, is likely to do better."
        )
    return "\n".join(lines)


def holds_a_preview(out: Path) -> bool:
    try:
        with np.load(out / "train.npz") as file, Image.open(out / "train.png") as picture:
            side = file["images"].shape[1]
            return set(file) == {"images", "x1", "x2"} and picture.width == SHOWN * (side + 2) + 2
    except Exception:  # other people's files fail in many different ways
        return False


def picture(dataset: Any, seed: int = 0) -> Image.Image:
    """A row of random images for each x1, so that the minority is as rare as it is in training."""
    from torchvision.utils import make_grid  # here, since torchvision is slow to import

    train = dataset.train
    rows = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    cells = train.images.new_zeros(dataset.layout.n1, SHOWN, *train.images.shape[1:])
    for x1, row in enumerate(cells):
        shown = rows[train.x1[rows] == x1][:SHOWN]
        row[: len(shown)] = train.images[shown]
    return show.to_picture(make_grid(cells.flatten(0, 1), SHOWN))


@dataclass(frozen=True)
class Options:
    out: Path = Path("preview")  # default: preview/
    data_dir: Path | None = None  # downloads and caches


def main(about: str, load: Callable[..., Any], argv: list[str] | None) -> None:
    """The command of data.py."""
    given = vars(flags.parser_for(about, Options, Choice).parse_args(argv))
    where, which = flags.checked(given, Options, Choice)
    options, choice = Options(**where), Choice(**which)
    dataset, out = load(choice, options.data_dir), options.out
    print(describe(dataset))
    out.mkdir(parents=True, exist_ok=True)
    with files.locked(out / ".lock"):  # so that both files are of one set
        if not holds_a_preview(out):
            files.refuse_to_overwrite(out, ["train.png", "train.npz"])
        files.save_samples(out / "train.npz", dataset.train)
        files.save_picture(out / "train.png", picture(dataset, choice.seed))
    print(f"Wrote train.png and train.npz in {out}")
