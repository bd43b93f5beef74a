"""What every dataset provides, and what a model may know of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

L = TypeVar("L", bound="Labels")


class InputError(ValueError):
    """Something the user can put right. The message gives the cause and the remedy."""


def listed(faults: list[str]) -> str:
    """The first twenty, and a count of the others."""
    more = [f"and {len(faults) - 20:,} more"] if len(faults) > 20 else []
    return "\n".join(faults[:20] + more)


def refuse_all(faults: list[str], remedy: str = "") -> None:
    """One message for them all, so that nobody mends them one run at a time."""
    if faults:
        count = f"{len(faults):,} faults:\n" if len(faults) > 1 else ""
        raise InputError(f"{count}{listed(faults)}\n{remedy}".strip())


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a folder of own images is read. docs/datasets.md has the flag of each."""

    labels: str | None = None
    file_column: str | None = None
    ignore: tuple[str, ...] = ()
    group: str | None = None
    bins: int | None = None
    skip_unreadable: bool = False
    reader: int = 2  # 1 keeps the split and the pixels that runs of format 1 were trained on


@dataclass(frozen=True)
class Choice:
    """Which set to build. A builder reads the fields that concern it."""

    dataset: str  # a name, or the path of a folder
    corr: float | str
    seed: int  # draws the training set, and nothing else
    data_dir: Path
    demo: bool  # build on the bundled digits
    attributes: tuple[str, str] | None  # of a folder: the columns that hold x1 and x2
    size: int | None  # of a folder: the side that its images are brought to
    swap: bool = False  # a folder's majority has to be found anew
    reading: Reading = Reading()


@dataclass(frozen=True)
class Labels:
    """What N images show, or are asked to show. Indexing selects rows."""

    x1: Tensor  # (N,) int64, an index into Layout.x1_names
    x2: Tensor  # (N,) int64, an index into Layout.x2_names
    extra: Tensor  # (N, E) float32, conditioning that is given but not judged; E may be 0

    def __len__(self) -> int:
        return len(self.x1)

    def __getitem__(self: L, rows: Tensor | slice) -> L:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def to(self: L, device: torch.device | str) -> L:
        # Decoded images have their channels last, which on a GPU every layer would then keep.
        order = (
            torch.preserve_format if torch.device(device).type == "cpu" else torch.contiguous_format
        )
        return type(self)(**{k: v.to(device, memory_format=order) for k, v in vars(self).items()})

    def join(self: L, other: L) -> L:
        return type(self)(**{k: torch.cat([v, vars(other)[k]]) for k, v in vars(self).items()})

    def draw(self: L, n: int) -> L:
        """n random rows, chosen on the device that holds them."""
        return self[torch.randint(len(self), (n,), device=self.x1.device)]


@dataclass(frozen=True)
class Split(Labels):
    images: Tensor  # (N, C, H, W) uint8


@dataclass(frozen=True)
class Layout:
    """All that a model needs to know of a dataset. Plain values, so that a checkpoint holds it."""

    attributes: tuple[str, str]  # what x1 and x2 are called
    x1_names: tuple[str, ...]
    x2_names: tuple[str, ...]
    pairing: tuple[int, ...]  # the x2 that usually goes with each x1
    channels: int
    size: int  # images are square
    n_extra: int = 0  # columns of Labels.extra: none, or the four of a zigzag's end points
    have: tuple[int, ...] = ()  # how many images each pair has, for --balance
    source: str = ""  # which files the set was made from, where that can differ between runs
    unseen: tuple[int, ...] = ()  # the pairs that --unseen took out of the training set
    levels: tuple[float, ...] = ()  # black and white, in a folder's files of more than 8 bits

    @property
    def n1(self) -> int:
        return len(self.x1_names)

    @property
    def n2(self) -> int:
        return len(self.x2_names)

    def name(self, x1: int, x2: int) -> str:
        return f"({self.x1_names[x1]}, {self.x2_names[x2]})"

    def is_majority(self, labels: Labels) -> Tensor:
        return labels.x2 == labels.x1.new_tensor(self.pairing)[labels.x1]

    def is_unseen(self, labels: Labels) -> Tensor:
        return torch.isin(self.pair(labels), labels.x1.new_tensor(self.unseen))

    def pair(self, labels: Labels) -> Tensor:
        """One number for each (x1, x2), in the order in which a grid is read."""
        return labels.x1 * self.n2 + labels.x2

    def counts(self, labels: Labels) -> Tensor:
        return self.pair(labels).bincount(minlength=self.n1 * self.n2).view(self.n1, self.n2)

    def reach(self, labels: Labels) -> Tensor:
        """Appendix D's mask on γ, (N, 1, H, W): 1 along the line that joins the end points.

        Ours: with no line it is 1 everywhere, since a zigzag that has to go could be anywhere.
        """
        if not self.n_extra:
            return labels.extra.new_ones(len(labels), 1, self.size, self.size)
        at = torch.linspace(-1, 1, self.size, device=labels.extra.device)
        column0, row0, column1, row1 = labels.extra.T[:, :, None, None, None]
        line = row0 + (row1 - row0) * (at - column0) / (column1 - column0)  # its row, by column
        near = (at[:, None] - line).abs() < 8 / self.size  # 3.9 pixels: a zigzag stays within
        return (near | (column0 == column1)).float()


@dataclass(frozen=True)
class Dataset:
    layout: Layout
    train: Split  # biased, and all that a model may see
    oracle_train: Split  # for the judge alone, which draws every pair equally often
    held_out: Split  # nothing is trained on it. Balanced, except for the user's own images
    files: tuple[str, ...] = ()  # of a folder: each training image's path within it
    notes: tuple[str, ...] = ()  # of a folder: what was understood, and warnings


def to_float(images: Tensor) -> Tensor:
    """uint8 to [-1, 1], the range that every network works in."""
    return images / 127.5 - 1


def to_uint8(y: Tensor) -> Tensor:
    return ((y + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def rows_of(mask: Tensor) -> Tensor:
    """Where a mask is true. The meta device knows no values, so there that is everywhere."""
    return torch.arange(len(mask), device=mask.device) if mask.is_meta else mask.nonzero()[:, 0]


def rank_within(group: Tensor) -> Tensor:
    """For each row, how many earlier rows are in its group: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    in_order, order = group.sort(stable=True)
    return (torch.arange(len(group)) - torch.searchsorted(in_order, in_order))[order.argsort()]


def fixed_rng() -> torch.Generator:
    """For all that the judge uses, so that every seed and strength meets the same one."""
    return torch.Generator().manual_seed(2026)


def deal(x1: Tensor, n_minority: int, n: int) -> Tensor:
    """For sorted x1, an x2 that equals it in all but n_minority rows. Both have n values.

    The rare values are dealt out in turn rather than drawn: at 99.5% a pair has under three
    images, and chance would leave some pairs with none.
    """
    turn = torch.arange(n_minority)
    shift = torch.zeros_like(x1)
    shift[turn * len(x1) // max(n_minority, 1)] = 1 + turn % (n - 1)
    return (x1 + shift) % n


def at_most(limits: Tensor, labels: Labels, rng: torch.Generator) -> Tensor:
    """A mask that keeps limits[x1, x2] random rows of each pair, or all if there are fewer."""
    order = torch.randperm(len(labels), generator=rng)
    pair = labels.x1 * limits.shape[1] + labels.x2
    return rank_within(pair[order])[order.argsort()] < limits.flatten()[pair]
