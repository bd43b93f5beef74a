"""Which of a folder's images are held out, so that nothing that is scored was trained on."""

import hashlib
from collections import Counter, defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from .base import InputError, Labels, Layout, at_most, fixed_rng
from .listing import SPLIT_NUMBERS, SPLITS, Row, split_named

ALIKE = 0.1  # copies differ by less than this share of their own contrast
NEAR = 3.0  # and their 4 × 4 thumbnails by less than this many grey levels


def stated(rows: list[Row], by_folders: bool) -> tuple[list[bool] | None, list[str]]:
    """What the user holds out, if anything, and how that was understood."""
    folders = [[s for name in row.file.split("/")[:-1] if (s := split_named(name))] for row in rows]
    by_folder = [by_folders and any(SPLITS[name] for name in names) for names in folders]
    cells = Counter(row.split for row in rows)
    if None in cells and len(cells) == 1:
        if any(by_folder):
            return by_folder, [
                "Split: images in folders such as test/ and validation/ are held out"
            ]
        return None, ["Split: none is given, so a fifth of each pair is held out"]
    if set(cells) == {"0", "1"} and cells["1"] > cells["0"]:
        raise InputError(
            f"{rows[0].where}: the split is 1 more often than 0, so either may be the training "
            "set. Write train and test in that column."
        )
    is_held = SPLITS | SPLIT_NUMBERS
    held = [is_held[row.split or "train"] for row in rows]
    names = sorted(name for name in cells if name and is_held[name])
    notes = [f"Split: the rows of {', '.join(names) or 'no split'} are held out"]
    if n := sum(a and not b for a, b in zip(by_folder, held, strict=True)):
        notes.append(
            f"warning: {n} images in a folder such as test/ are trained on, as their split says."
        )
    return held, notes


def copies(images: Tensor) -> list[tuple[int, int]]:
    """Pairs of rows that show one picture, also after it was resized or compressed again."""
    first: dict[bytes, int] = {}
    keys = (hashlib.sha256(image.numpy().tobytes()).digest() for image in images)
    pairs = [(i, first.setdefault(key, i)) for i, key in enumerate(keys)]
    rows = torch.tensor(list(first.values()))
    small = [F.adaptive_avg_pool2d(images[block].float().mean(1), 4) for block in rows.split(1024)]
    points = torch.cat(small).flatten(1).numpy()
    _, nearest = KDTree(points).query(points, k=4, eps=1, distance_upper_bound=4 * NEAR)
    for i, k in zip(*np.nonzero(nearest < len(rows)), strict=True):
        a, b = int(rows[i]), int(rows[nearest[i, k]])
        if a != b:
            y = images[[a, b]].float()
            if (y[0] - y[1]).square().mean() < ALIKE**2 * y.var((2, 3)).mean():
                pairs.append((a, b))
    return pairs


def groups_of(rows: list[Row], images: Tensor) -> Tensor:
    """A number for each row, which copies share, and so do the rows of one --group."""
    first: dict[str, int] = {}
    pairs = [(i, first.setdefault(row.group, i)) for i, row in enumerate(rows) if row.group]
    ends = np.array(pairs + copies(images)).T
    links = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(rows), len(rows)))
    return torch.from_numpy(connected_components(links, directed=False)[1]).long()


def a_fifth(layout: Layout, labels: Labels, groups: Tensor) -> Tensor:
    """A mask of whole groups, with at most a fifth of each pair."""
    room = layout.counts(labels) // 5
    if len(groups.unique()) == len(groups):
        return at_most(room, labels, fixed_rng())
    members: dict[int, Counter[int]] = defaultdict(Counter)
    for group, pair in zip(groups.tolist(), layout.pair(labels).tolist(), strict=True):
        members[group][pair] += 1
    left, held = room.flatten().tolist(), []
    for group in torch.randperm(len(members), generator=fixed_rng()).tolist():
        if all(n <= left[pair] for pair, n in members[group].items()):
            held.append(group)
            for pair, n in members[group].items():
                left[pair] -= n
    return torch.isin(groups, torch.tensor(held))
