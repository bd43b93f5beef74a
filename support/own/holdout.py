"""Which images belong together, so that nothing that is scored has a relative in training."""

import hashlib
import re
from collections import Counter, defaultdict

from support.errors import InputError
from support.own.splits import Row, says

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

Links = list[tuple[int, int]]  # pairs of rows
IDENTITY = r"id|patient|subject|person|identity|participant|lesion|case|study|video|user|group"
NEIGHBOURS = 10


def equal(keys: list) -> Links:
    first: dict[object, int] = {}
    return [(i, first.setdefault(key, i)) for i, key in enumerate(keys) if key]


def copies(images: Tensor) -> Links:
    """Rows that show one picture: also mirrored, trimmed, brighter, grey or compressed again.

    In grey, and at one contrast, a copy is far nearer to it than its other neighbours are.
    """
    links = equal([hashlib.sha256(image.numpy().tobytes()).digest() for image in images])
    luma = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
    grey = torch.cat([F.adaptive_avg_pool2d((y * luma).sum(1), 12) for y in images.split(256)])
    rows = torch.tensor([i for i, first in links if i == first and grey[i].std() > 1]).long()
    if (k := min(NEIGHBOURS, len(rows))) < 2:
        return links
    grey = grey[rows] - grey[rows].mean((1, 2), keepdim=True)
    points, mirrored = (F.normalize(y.flatten(1)) for y in (grey, grey.flip(2)))
    axes = torch.linalg.eigh(points.T @ points).eigenvectors[:, -16:]  # a tree needs few of them
    tree = KDTree((points @ axes).numpy())
    for block in torch.arange(len(rows)).split(4096):
        both = torch.stack([points[block], mirrored[block]], dim=1)  # (B, 2, 144)
        near = torch.from_numpy(tree.query((both @ axes).numpy(), k, eps=1)[1])  # (B, 2, k)
        apart = (points[near] - both[:, :, None]).norm(dim=3)
        usual = apart[:, 0].amax(1)[:, None, None]
        is_copy = (apart < 0.1) | (apart < 0.45 * usual.clamp(max=1))
        ours = block[is_copy.nonzero()[:, 0]]
        links += zip(rows[ours].tolist(), rows[near[is_copy]].tolist(), strict=True)
    return links


def joined(links: Links, n: int) -> Tensor:
    """A number for each of n rows, which linked rows share."""
    ends = np.array(links).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(n, n))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def ties(rows: list[Row]) -> dict[str, list[str]]:
    """Whatever may tie images together: each column, each level of folders, a name's start."""
    columns = dict.fromkeys(name for row in rows for name in row.cells)
    found = {name: [r.cells.get(name, "").removesuffix(".0") for r in rows] for name in columns}
    folders = [row.file.split("/")[:-1] for row in rows]
    for i in range(max(map(len, folders))):
        found[f"level {i + 1} of the folders"] = ["".join(names[i : i + 1]) for names in folders]
    starts = (re.match(r"(.*)[-_ ]|", row.file.rpartition("/")[2]) for row in rows)
    return found | {"the start of the file names": [start[0] if start else "" for start in starts]}


def groups_of(
    rows: list[Row], images: Tensor, named: str | None, held: list[bool] | None
) -> tuple[Tensor, list[str]]:
    """A number for each row, which those that belong together share, and what tied them."""
    n, links, found = len(rows), copies(images), ties(rows)
    if named not in (None, "none", *found):
        raise InputError(f"--group {named}: there is no such column. Check its spelling.")
    groups, pairs = joined(links, n), len({row.values for row in rows})
    by = ["their likeness"] if len(groups.unique()) < n else []

    def is_identity(name: str) -> bool:  # but not a class's id, which has no more values than that
        is_called_so = says(IDENTITY, name) or says(IDENTITY, found[name][0])
        return name == named or is_called_so and len(set(found[name])) > max(pairs, 5)

    names = [name for name in found if named in (None, name)]
    for name in sorted(names, key=lambda name: (not is_identity(name), -len(set(found[name])))):
        more = joined(links + (tied := equal(found[name])), n)
        ties_few = more.bincount().max() <= max(n / 20, int(groups.bincount().max()))
        if held and any(held):  # a trait that the user's own split cuts across, such as an age
            is_held = torch.tensor(held)
            ties_few &= torch.isin(more[is_held], more[~is_held]).float().mean() < 0.5
        leaves_two_sides = name == named or more.bincount().max() <= n / 2
        is_new = len(more.unique()) < len(groups.unique())
        if is_new and leaves_two_sides and (ties_few or is_identity(name)):
            groups, links, by = more, links + tied, [*by, name]
    return groups, by


def a_fifth(pair: Tensor, groups: Tensor) -> Tensor:
    """A mask of whole groups, with at most a fifth of each pair."""
    members: dict[int, Counter[int]] = defaultdict(Counter)
    for group, of in zip(groups.tolist(), pair.tolist(), strict=True):
        members[group][of] += 1
    left, held = (pair.bincount() // 5).tolist(), []
    rng = torch.Generator().manual_seed(2026)  # so that every seed meets the same judge
    for group in torch.randperm(len(members), generator=rng).tolist():
        if all(n <= left[of] for of, n in members[group].items()):
            held.append(group)
            for of, n in members[group].items():
                left[of] -= n
    return torch.isin(groups, torch.tensor(held))
