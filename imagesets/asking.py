"""What to ask a model for: labels for named pairs, or for those that a set lacks."""

import torch
from torch import Tensor

from . import label_file, mnistcorr
from .base import InputError, Labels, Layout, fixed_rng

MAX_SAMPLES = 1_000_000  # they are held in memory


def asking_for(layout: Layout, pairs: Tensor) -> Labels:
    """Labels for these values of Layout.pair, with end points where the dataset has them."""
    x1, x2 = pairs // layout.n2, pairs % layout.n2
    extra = mnistcorr.end_points(x2, fixed_rng()) if layout.n_extra else torch.empty(len(x1), 0)
    return Labels(x1, x2, extra)


def request(layout: Layout, x1: str | None, x2: str | None, n: int) -> Labels:
    """n labels with the named values. An attribute that is not named takes each value in turn."""
    choices = []
    for flag, typed, names in ("--x1", x1, layout.x1_names), ("--x2", x2, layout.x2_names):
        name = typed and label_file.tidy(typed)
        if name is not None and name not in names:
            raise InputError(f"{flag} {name} is out of range. Choose from: {', '.join(names)}.")
        choices.append(torch.tensor([i for i, value in enumerate(names) if name in (None, value)]))
    pairs = (choices[0][:, None] * layout.n2 + choices[1]).flatten()
    return asking_for(layout, pairs[torch.arange(n) % len(pairs)])


def balance(layout: Layout) -> Labels:
    """What brings every pair up to the largest one."""
    missing = max(layout.have) - torch.tensor(layout.have)
    if not 0 < missing.sum() <= MAX_SAMPLES:
        raise InputError(
            f"evening the set out takes {int(missing.sum()):,} images, and one command draws 1 to "
            f"{MAX_SAMPLES:,}. Use --x1, --x2 and --samples instead of --balance."
        )
    return asking_for(layout, torch.repeat_interleave(missing))


def wanted(layout: Layout, x1: str | None, x2: str | None, n: int | None, even: bool) -> Labels:
    """What --x1, --x2, --samples and --balance ask for together."""
    if not even:
        return request(layout, x1, x2, n or 100)
    if (x1, x2, n) != (None, None, None):
        raise InputError("--balance chooses the pairs and counts. Drop --x1, --x2 and --samples.")
    return balance(layout)
