"""Which images belong together, so that nothing that is scored has a relative in training."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from support.errors import InputError
from support.own.index import without_suffix
from support.own.splits import Row, says

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

Links = list[tuple[int, int]]  # pairs of rows
NEIGHBOURS = 10


def equal(keys: list) -> Links:
    first: dict[object, int] = {}
    return [(i, first.setdefault(key, i)) for i, key in enumerate(keys) if key]


def copies(images: Tensor, turns: int = 4, slack: float = 3) -> Links:
    """Rows that show one picture: also turned, mirrored, trimmed, brighter, grey or recompressed.

    In grey, and at one contrast, a copy is far nearer to it than its other neighbours are. So the
    search can have much slack, which keeps it quick on a large set.
    """
    links = equal([hashlib.sha256(image.numpy().tobytes()).digest() for image in images])
    luma = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
    grey = torch.cat([F.adaptive_avg_pool2d((y * luma).sum(1), 12) for y in images.split(256)])
    rows = torch.tensor([i for i, first in links if i == first and grey[i].std() > 1]).long()
    if (k := min(NEIGHBOURS, len(rows))) < 2:
        return links
    grey = grey[rows] - grey[rows].mean((1, 2), keepdim=True)
    points, mirrored = F.normalize(grey.flatten(1)), grey.flip(2)
    axes = torch.linalg.eigh(points.T @ points).eigenvectors[:, -16:]  # a tree needs few of them
    tree = KDTree((points @ axes).numpy())
    for block in torch.arange(len(rows)).split(1024):
        turned = [y.rot90(i, (1, 2)) for i in range(turns) for y in (grey[block], mirrored[block])]
        views = F.normalize(torch.stack(turned, dim=1).flatten(2), dim=2)  # (B, 8, 144)
        near = torch.from_numpy(tree.query((views @ axes).numpy(), k, eps=slack)[1])  # (B, 8, k)
        apart = (points[near] - views[:, :, None]).norm(dim=3)
        usual = apart[:, 0].amax(1)[:, None, None]
        is_copy = apart < 0.1  # among so many turned views, a looser match would be chance
        is_copy[:, :2] |= apart[:, :2] < 0.45 * usual.clamp(max=1)
        ours = block[is_copy.nonzero()[:, 0]]
        links += zip(rows[ours].tolist(), rows[near[is_copy]].tolist(), strict=True)
    return links


def joined(links: Links, n: int) -> Tensor:
    """A number for each of n rows, which linked rows share."""
    ends = np.array(links).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(n, n))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def ties(rows: list[Row]) -> Iterator[tuple[str, list[str], str]]:
    """Whatever could tie images: its name, each row's value, and the word that labels it."""
    for name in dict.fromkeys(name for row in rows for name in row.cells):
        yield name, [row.cells.get(name, "").removesuffix(".0") for row in rows], name
    texts = [
        "/".join(n for n in row.file.split("/") if n not in row.values).casefold()
        for row in rows  # without the folders that are labels
    ]
    parts = [re.findall(r"\d+|[^\W\d_]+", without_suffix(text)) for text in texts]
    if len(set(map(len, parts))) > 3:  # the digits of a hash, say, are no parts of their own
        parts = [re.findall(r"[^\W_]+", without_suffix(text)) for text in texts]
    for i in range(max(map(len, parts))):
        label = " ".join(parts[0][max(i - 1, 0) : i + 1])
        yield f"path_start_{i + 1}", [" ".join(p[: i + 1]) for p in parts], ""
        yield f"path_part_{i + 1}", ["".join(p[i : i + 1]) for p in parts], label
        yield f"path_end_{i + 1}", ["".join(p[::-1][i : i + 1]) for p in parts], ""


def restarts(rows: list[Row], name: str, values: list[str]) -> bool:
    """Whether a part of the paths is a counter that starts again, from 0 or 1, in each folder."""
    counted = defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        if name.startswith("path_") and (number := re.search(r"\d+$", value)):
            counted[row.file.rpartition("/")[0]].append(int(number[0]))
    counters = [n for n in counted.values() if min(n) < 2 and len(set(n)) == len(n) > max(n) / 2]
    return len(counters) > 1 and 2 * sum(len(n) for n in counters if len(n) > 1) > len(rows)


def rank(tie: tuple[str, list[str], str]) -> tuple:
    """Many small groups come first. A lone part comes late, since it may just count the visits."""
    counts = Counter(filter(None, tie[1]))
    is_sparse = sum(n for n in counts.values() if n > 1) < len(tie[1]) / 5
    return len(counts) < 10 or is_sparse, tie[0].startswith(("path_part", "path_end")), -len(counts)


def gives_away(groups: Tensor, x1: Tensor) -> float:
    """How much more often than by chance another image of a group has an image's x1."""
    _, both, alike = (groups * (x1.max() + 1) + x1).unique(return_inverse=True, return_counts=True)
    others, chance = groups.bincount()[groups] - 1, x1.bincount()[x1] / len(x1)
    return float(((alike[both] - 1) / others - chance).nansum()) / len(x1)


def groups_of(
    rows: list[Row],
    images: Tensor,
    x1: Tensor,
    pair: Tensor,
    named: str | None,
    held: Tensor | None,
    is_no_tie: Callable[..., bool] = restarts,
) -> tuple[Tensor, list[str]]:
    """A number for each row, which those that belong together share, and what tied them.

    A split that is too strict costs little, so every tie is kept that leaves enough to score.
    """
    n, links, found = len(rows), copies(images), [t for t in ties(rows) if named in (None, t[0])]
    found = [tie for tie in found if named or not is_no_tie(rows, *tie[:2])]
    if not found and named not in (None, "none"):
        raise InputError(f"--group {named}: there is no such column. Check its spelling.")
    groups, fifth = joined(links, n), int((pair.bincount() // 5).sum())
    by, most = ["their likeness"] if len(groups.unique()) < n else [], gives_away(groups, x1)

    def leaves_a_fifth(groups: Tensor) -> bool:
        x1_held = x1[a_fifth(pair, groups)]
        return abs(len(x1_held) - fifth) <= fifth / 2 and 2 * len(x1_held.unique()) > len(
            x1.unique()
        )

    for name, cells, label in sorted(found, key=rank):
        tied = equal(cells) + [(0, 0)]
        alone, more = joined(tied, n), joined(links + tied, n)
        is_fine = len(alone.unique()) >= (4 if held is None else 10)  # a yes or no is only a trait
        if more.max() == groups.max() or not (named or is_fine and leaves_a_fifth(alone)):
            continue
        if held is None:
            is_kept = leaves_a_fifth(more)
        else:  # the user's own split may cut across a trait, such as an age, but not across an id
            is_uncut = bool(torch.isin(more[held], more[~held]).sum() < held.sum() / 2)
            is_kept = is_uncut or says("id|patient|subject|person", label)
        what = f"{name} (such as {next(filter(None, cells))!r})"
        if is_kept or named:
            groups, links, by = more, links + tied, [*by, what]
            most = max(most, gives_away(alone, x1))
        elif held is None and gives_away(alone, x1) > most + 0.2:
            raise InputError(
                f"images that share {what} mostly share their class, but cannot stay together as "
                f"well as those that share {', '.join(by)}. Choose one, as in --group {name}."
            )
    return groups, by


def a_fifth(pair: Tensor, groups: Tensor, overshoot: bool = True) -> Tensor:
    """A mask of whole groups: those that fit in a fifth of each pair, and any that get nearer."""
    members: dict[int, Counter[int]] = defaultdict(Counter)
    for group, of in zip(groups.tolist(), pair.tolist(), strict=True):
        members[group][of] += 1
    sizes, held = pair.bincount().tolist(), set()
    left = [size // 5 for size in sizes]
    rng = torch.Generator().manual_seed(2026)  # so that every seed meets the same judge
    order = torch.randperm(len(members), generator=rng).tolist()
    for spare in 0, 0.3 * overshoot:  # at least half of each pair stays for training
        for group in (group for group in order if group not in held):
            taken = members[group].items()
            is_nearer = sum(abs(left[of] - n) - abs(left[of]) for of, n in taken) < 0
            if is_nearer and all(n <= left[of] + spare * sizes[of] for of, n in taken):
                held.add(group)
                for of, n in taken:
                    left[of] -= n
    return torch.isin(groups, torch.tensor(list(held)))
