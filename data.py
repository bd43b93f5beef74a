"""Image sets in which two attributes, x1 and x2, are correlated.

    python data.py --dataset cmnist --corr 0.99 --out preview/
    python data.py --dataset photos/ --attributes species background

prints the count of each attribute pair, and writes train.png and train.npz. See docs/datasets.md.
"""

import math
import sys
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, pairwise
from pathlib import Path
from types import ModuleType
from typing import Self

from support import preview, show, sources
from support.errors import InputError, exit_on_error
from support.settings import BUILT_IN, Choice, default_data_dir, settled
from support.show import to_uint8 as to_uint8  # "as" marks what others use

import torch
from PIL import Image
from torch import Tensor

# ------------------------------------------------------------------------------------------------
# What every dataset provides, and what a model may know of it


@dataclass(frozen=True)
class Labels:
    """What N images show, or are asked to show. Indexing selects rows."""

    x1: Tensor  # (N,) int64, an index into Layout.x1_names
    x2: Tensor  # (N,) int64, an index into Layout.x2_names
    extra: Tensor  # (N, E) float32, conditioning that is given but not judged; E may be 0

    def __len__(self) -> int:
        return len(self.x1)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def to(self, device: torch.device | str) -> Self:
        # Decoded images have their channels last, which on a GPU every layer would then keep.
        order = (
            torch.preserve_format if torch.device(device).type == "cpu" else torch.contiguous_format
        )
        return type(self)(**{k: v.to(device, memory_format=order) for k, v in vars(self).items()})

    def join(self, other: Self) -> Self:
        return type(self)(**{k: torch.cat([v, vars(other)[k]]) for k, v in vars(self).items()})

    def showing(self, images: Tensor) -> "Split":
        return Split(self.x1, self.x2, self.extra, images)

    def draw(self, n: int) -> Self:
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

    def words(self, attribute: int) -> tuple[str, ...]:
        """What pictures call the values of x1 (0) or x2 (1). Files hold the colours as numbers."""
        is_palette = self.size == 28 and self.attributes[attribute] == "colour"  # own sets have 32+
        return COLOURS if is_palette else show.legible((self.x1_names, self.x2_names)[attribute])

    def name(self, x1: int, x2: int) -> str:
        return f"({self.x1_names[x1]}, {self.x2_names[x2]})"

    def is_majority(self, labels: Labels) -> Tensor:
        return labels.x2 == labels.x1.new_tensor(self.pairing)[labels.x1]

    def pair(self, labels: Labels) -> Tensor:
        """One number for each (x1, x2), in the order in which a grid is read."""
        return labels.x1 * self.n2 + labels.x2

    def counts(self, labels: Labels) -> Tensor:
        return self.pair(labels).bincount(minlength=self.n1 * self.n2).view(self.n1, self.n2)

    def turn(self, labels: Labels) -> Tensor:
        """For each row, how many earlier rows have its pair."""
        return rank_within(self.pair(labels))

    def asking_for(self, pairs: Tensor) -> Labels:
        """Labels for these values of `pair`, with end points where the dataset has them."""
        x1, x2 = pairs // self.n2, pairs % self.n2
        extra = end_points(x2, fixed_rng()) if self.n_extra else torch.empty(len(x1), 0)
        return Labels(x1, x2, extra)

    def every_pair(self, times: int) -> Labels:
        return self.asking_for(torch.arange(self.n1 * self.n2).repeat_interleave(times))

    def evened[L: Labels](self, labels: L, enough: int) -> L:
        """Each pair cut to `enough` rows, or to the rarest's count if that is more. 0 keeps all."""
        if not enough or not len(labels):
            return labels
        counts = self.counts(labels)
        limit = counts[counts > 0].min().clamp(min=enough)
        return labels[at_most(limit.expand_as(counts), labels, fixed_rng())]

    @property
    def lanes(self) -> int:
        """The planes that `line` gives."""
        return 7 if self.n_extra else 0

    def across(self, labels: Labels) -> Tensor:
        """(N, 1, H, W): from -1 to 1 across the band that a zigzag stays in. With none, it is 1."""
        if not self.n_extra:
            return labels.extra.new_ones(len(labels), 1, self.size, self.size)
        at = torch.linspace(-1, 1, self.size, device=labels.extra.device)
        column0, row0, column1, row1 = labels.extra.T[:, :, None, None, None]
        row = row0 + (row1 - row0) * (at - column0) / (column1 - column0)  # by column
        return ((at[:, None] - row) * self.size / 8).nan_to_num(1)  # 3.9 pixels to each side

    def reach(self, labels: Labels) -> Tensor:
        """Appendix D's mask on γ, (N, 1, H, W): that band. Ours: with none, it is 1 everywhere."""
        band = (self.across(labels).abs() < 1).float()
        return band + 1 - band.amax((2, 3), keepdim=True)

    @property
    def n_band(self) -> int:
        """The planes that `band` gives."""
        return 9 if self.n_extra else 0

    def band(self, labels: Labels) -> list[Tensor]:
        """That mask as inputs of a head, each (N, planes, H, W). A set with no zigzag has none.

        Ours: a convolution cannot tell where it is. So inside the mask, one plane says how far
        across the band a pixel lies, and sines and cosines say which column it is in.
        """
        if not self.n_extra:
            return []
        across, columns = self.across(labels), torch.arange(self.size, device=labels.extra.device)
        periods = 4 * 2 ** columns[:4, None, None]  # from 4 to 32 pixels
        angles, inside = 2 * math.pi * columns / periods, across.abs() < 1
        return [inside * angles.sin(), inside * angles.cos(), inside * across]

    def line(self, labels: Labels) -> Tensor:
        """Ours: the band, cut along its length into lanes a pixel wide, (N, lanes, H, W)."""
        centres = torch.arange(self.lanes, device=labels.extra.device)[:, None, None] - 3
        return (1 - (4 * self.across(labels) - centres).abs()).relu()


@dataclass(frozen=True)
class Dataset:
    layout: Layout
    train: Split  # biased, and all that a model may see
    oracle_train: Split  # for the judge alone, which draws every pair equally often
    held_out: Split  # nothing is trained on it. Balanced, except for the user's own images
    files: tuple[str, ...] = ()  # of a folder: each training image's path within it
    notes: tuple[str, ...] = ()  # of a folder: what was understood, and warnings
    groups: Tensor | None = None  # of a folder: held-out images of one number belong together
    listed: str = ""  # of a folder: each file with its labels, its side and its group, as JSON


def to_float(images: Tensor) -> Tensor:
    """uint8 to [-1, 1], the range that every network works in."""
    return images / 127.5 - 1


# ------------------------------------------------------------------------------------------------
# Dealing images out to pairs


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


# ------------------------------------------------------------------------------------------------
# Colored-MNIST (section 5.1): x1 is the digit, x2 the colour, and colour i goes with digit i

PALETTE = (  # the colours of "Learning from Failure" (Nam et al., 2020)
    (0.983682, 0.312519, 0.168575),
    (0.990530, 0.915605, 0.351512),
    (0.672964, 0.461070, 0.579808),
    (0.783252, 0.831556, 0.601329),
    (0.088016, 0.777963, 0.981808),
    (0.321393, 0.961055, 0.446450),
    (0.024616, 0.235650, 0.758666),
    (0.555247, 0.101580, 0.761763),
    (0.207723, 0.392949, 0.018702),
    (0.833658, 0.202409, 0.266943),
)
COLOURS = ("red", "yellow", "mauve", "beige", "cyan", "green", "blue", "purple", "olive", "crimson")
SIGMA = 0.005  # how far one image's colour strays from the palette's
IMAGES = 55_000  # Table 3


def paint(grey: Tensor, digit: Tensor, colour: Tensor, rng: torch.Generator) -> Split:
    rgb = torch.tensor(PALETTE)[colour] + SIGMA * torch.randn(len(grey), 3, generator=rng)
    rgb, grey = rgb.clamp(0, 1)[:, :, None, None], grey[:, None]
    blocks = zip(rgb.split(500), grey.split(500), strict=True)  # all at once, the floats are slow
    images = torch.cat([(c * y).to(torch.uint8) for c, y in blocks])  # (N, 3, 28, 28)
    return Split(digit, colour, torch.empty(len(grey), 0), images)


def paint_biased(grey: Tensor, digit: Tensor, corr: float, rng: torch.Generator) -> Split:
    """A share 1 - corr takes any of the ten colours, so the minority is 0.9 of that (Table 3)."""
    rows = torch.randperm(len(digit), generator=rng)[:IMAGES]
    rows = rows[digit[rows].argsort(stable=True)]  # digit by digit, so that each gets its share
    colour = deal(digit[rows], round(0.9 * (1 - corr) * len(rows)), 10)
    return paint(grey[rows], digit[rows], colour, rng)


def paint_balanced(grey: Tensor, digit: Tensor, rng: torch.Generator) -> Split:
    """Equally many images of every pair, as many as the rarest digit allows. None is used twice."""
    rank = rank_within(digit)
    rows = rank < digit.bincount().min() // 10 * 10
    return paint(grey[rows], digit[rows], rank[rows] % 10, rng)


def digits(choice: Choice, data_dir: Path) -> tuple[sources.Labelled, sources.Labelled]:
    """Grey digits to train on, and others to hold out."""
    if choice.preset != "demo":
        return sources.mnist(data_dir)
    grey, digit = sources.bundled_digits()
    held = rank_within(digit) < 100
    return (grey[~held], digit[~held]), (grey[held], digit[held])


def cmnist(choice: Choice, data_dir: Path, rng: torch.Generator) -> Dataset:
    (train, test), fixed = digits(choice, data_dir), fixed_rng()
    names = tuple("0123456789")
    return Dataset(
        Layout(("digit", "colour"), names, names, tuple(range(10)), channels=3, size=28),
        train=paint_biased(*train, strength(choice, balanced=0.0), rng),
        oracle_train=paint_balanced(*train, fixed),
        held_out=paint_balanced(*test, fixed),
    )


# ------------------------------------------------------------------------------------------------
# MNIST-Correlation (section 5.2): most even digits are clean, and most odd ones have a zigzag

LEFT, RIGHT = 2, 25  # the columns of a zigzag's end points
CENTRE = 13.5


@cache
def zigzag(row: int, drop: int) -> Tensor:
    """MNIST-C's zigzag (Mu and Gilmer, 2019) from (LEFT, row) to (RIGHT, row + drop), in [0, 1]."""
    angle, length = math.atan2(drop, RIGHT - LEFT), math.hypot(drop, RIGHT - LEFT)
    cos, sin = math.cos(angle), math.sin(angle)
    along, across = (0, 2, 6, 10, 14, 18, 22, length), (0, 2, -2, 2, -2, 2, -2, 1 / (20 - length))
    corners = [
        (LEFT + u * cos - v * sin, row + u * sin + v * cos)
        for u, v in zip(along, across, strict=True)
    ]
    ink, rows = torch.zeros(28, 28), torch.arange(28.0)[:, None]
    for (c0, r0), (c1, r1) in pairwise(corners):
        columns = torch.arange(math.floor(c0), math.ceil(c1))
        off = (rows - r0 - (columns - c0) * (r1 - r0) / (c1 - c0)).abs()  # above or below the line
        ink[:, columns] += (1 + (1 - off / 2.3).clamp(min=1e-6).log()).clamp(min=0)
    return ink.clamp(max=1)


def end_points(x2: Tensor, rng: torch.Generator) -> Tensor:
    """(N, 4): column and row of each end, from -1 to 1. A clean image has both at its centre."""
    row = torch.randint(0, 27, x2.shape, generator=rng)
    drop = torch.randint(-5, 5, x2.shape, generator=rng)
    one = torch.ones(len(x2))
    pixels = torch.stack([LEFT * one, row, RIGHT * one, row + drop], dim=1)
    return (pixels / CENTRE - 1) * x2[:, None]


def cross_out(grey: Tensor, parity: Tensor, x2: Tensor, rng: torch.Generator) -> Split:
    """Draw a zigzag over the digits whose x2 is 1."""
    ends, images = end_points(x2, rng), grey.clone()
    rows = ((ends[:, 1::2] + 1) * CENTRE).round().long().tolist()
    for i in x2.nonzero()[:, 0].tolist():
        ink = zigzag(rows[i][0], rows[i][1] - rows[i][0])
        images[i] = (grey[i] + 255 * ink).clamp(max=255)
    return Split(parity, x2, ends, images[:, None])


def cross_biased(grey: Tensor, digit: Tensor, corr: float, rng: torch.Generator) -> Split:
    """Table 4: each majority pair has 20,000 images, and the minority comes on top of that."""
    usual = len(digit) // 3
    rare = math.floor(round(usual * (1 - corr) / corr, 6))
    order = torch.randperm(len(digit), generator=rng)
    pools = (order[digit[order] % 2 == parity] for parity in (0, 1))
    turn = torch.arange(usual + rare)  # below about 68%, that is more than there are, so some recur
    rows = torch.cat([pool[turn % len(pool)] for pool in pools])
    parity = digit[rows] % 2
    return cross_out(grey[rows], parity, parity ^ (turn >= usual).repeat(2), rng)


def cross_balanced(grey: Tensor, digit: Tensor, rng: torch.Generator) -> Split:
    parity = digit % 2
    rank = rank_within(parity)
    rows = rank < parity.bincount().min() // 2 * 2
    return cross_out(grey[rows], parity[rows], rank[rows] % 2, rng)


def mnistcorr(choice: Choice, data_dir: Path, rng: torch.Generator) -> Dataset:
    if (corr := strength(choice, balanced=0.5)) < 0.5:
        raise InputError(f"--corr {corr} makes the majority the smaller part. Use 0.5 or more.")
    (train, test), fixed = digits(choice, data_dir), fixed_rng()
    names = ("even", "odd"), ("clean", "zigzag")
    return Dataset(
        Layout(("parity", "mark"), *names, pairing=(0, 1), channels=1, size=28, n_extra=4),
        train=cross_biased(*train, corr, rng),
        oracle_train=cross_balanced(*train, fixed),
        held_out=cross_balanced(*test, fixed),
    )


# ------------------------------------------------------------------------------------------------
# Corrupted-CIFAR10 (section 5.3): five classes, each of which mostly has its own corruption

CORRUPTIONS = ("gaussian", "shot", "impulse", "contrast", "brightness")


def corrupt(y: Tensor, name: str, rng: torch.Generator) -> Tensor:
    """CIFAR-10-C (Hendrycks and Dietterich, 2019) on pixels in [0, 1]. Ours: at severity 5."""
    if name == "gaussian":
        return y + 0.1 * torch.randn(y.shape, generator=rng)
    if name == "shot":
        return torch.poisson(50 * y, generator=rng) / 50
    if name == "impulse":
        u = torch.rand(y.shape, generator=rng)
        return torch.where(u < 0.07, (u < 0.035).float(), y)
    if name == "contrast":
        return torch.lerp(y.mean((2, 3), keepdim=True), y, 0.15)
    value = y.amax(1, keepdim=True)  # brightness: HSV's value rises, and hue and saturation stay
    return torch.where(value > 0, y / value, 1) * (value + 0.3).clamp(max=1)


def corrupted(clean: Tensor, x1: Tensor, x2: Tensor, rng: torch.Generator) -> Split:
    images = torch.empty_like(clean)
    for i, name in enumerate(CORRUPTIONS):
        y = corrupt(clean[x2 == i] / 255, name, rng)
        images[x2 == i] = (255 * y.clamp(0, 1)).to(torch.uint8)
    return Split(x1, x2, torch.empty(len(x1), 0), images)


def corrupt_biased(clean: Tensor, x1: Tensor, corr: float, rng: torch.Generator) -> Split:
    """Table 5: 4,000 of each class's 5,000 images, of which a share 1 - corr is the minority."""
    rows = torch.randperm(len(x1), generator=rng)
    rows = rows[rank_within(x1[rows]) < x1.bincount().min() * 4 // 5]
    rows = rows[x1[rows].argsort(stable=True)]
    return corrupted(clean[rows], x1[rows], deal(x1[rows], round((1 - corr) * len(rows)), 5), rng)


def corrupt_balanced(clean: Tensor, x1: Tensor, rng: torch.Generator, shift: int = 0) -> Split:
    rank = rank_within(x1)
    rows = rank < x1.bincount().min() // 5 * 5
    return corrupted(clean[rows], x1[rows], (rank[rows] + shift) % 5, rng)


def ccifar(choice: Choice, data_dir: Path, rng: torch.Generator) -> Dataset:
    ((clean, x1), test, source), fixed = sources.cifar(data_dir), fixed_rng()
    # The oracle meets each photo twice: the second time mirrored, and with another corruption.
    plain = corrupt_balanced(clean, x1, fixed)
    mirrored = corrupt_balanced(clean.flip(3), x1, fixed, shift=2)
    names = ("car", *sources.CIFAR_CLASSES[1:]), CORRUPTIONS
    return Dataset(
        Layout(("object", "corruption"), *names, tuple(range(5)), 3, size=32, source=source),
        train=corrupt_biased(clean, x1, strength(choice, balanced=0.2), rng),
        oracle_train=plain.join(mirrored),
        held_out=corrupt_balanced(*test, fixed),
    )


# ------------------------------------------------------------------------------------------------
# CelebA (section 5.4): of black and blond hair, men mostly have the first and women the second


def celeba(choice: Choice, data_dir: Path, rng: torch.Generator) -> Dataset:
    if choice.corr not in ("natural", "balanced", 0.99):
        raise InputError(f"celeba has no --corr {choice.corr}. Use natural, 0.99 or balanced.")
    assert choice.size
    names = ("male", "female"), ("black", "blond")
    layout = Layout(("gender", "hair"), *names, pairing=(0, 1), channels=3, size=choice.size)
    images, facts = sources.celeba(data_dir, layout.size)
    x1, x2, is_train = facts.T
    faces = Split(x1, x2, torch.empty(len(x1), 0), images)
    train, rest = faces[is_train == 1], faces[is_train == 0]

    counts = layout.counts(train)
    limits = counts.min().expand(2, 2) if choice.corr == "balanced" else counts.clone()
    if choice.corr == 0.99:  # Table 6 cuts black-haired women to blond men's number: really 94%
        limits[1, 0] = counts[0, 1]
    return Dataset(
        layout,
        train=train[at_most(limits, train, rng)],
        oracle_train=train,
        held_out=rest[at_most(layout.counts(rest).min().expand(2, 2), rest, fixed_rng())],
    )


# ------------------------------------------------------------------------------------------------
# Choosing a dataset

BUILDERS = BUILT_IN  # a set that is entered here becomes a choice of --dataset
BUILDERS |= {"cmnist": cmnist, "mnistcorr": mnistcorr, "ccifar": ccifar, "celeba": celeba}


def strength(choice: Choice, balanced: float) -> float:
    return choice.corr if isinstance(choice.corr, float) else balanced


def swapped(dataset: Dataset) -> Dataset:
    """One of the paper's sets with x1 and x2 exchanged. End points go, since they belong to x2."""
    was, splits = dataset.layout, (dataset.train, dataset.oracle_train, dataset.held_out)
    layout = replace(was, x1_names=was.x2_names, x2_names=was.x1_names, n_extra=0)
    layout = replace(layout, attributes=was.attributes[::-1])  # value i still goes with value i
    train, oracle_train, held_out = (Split(s.x2, s.x1, s.extra[:, :0], s.images) for s in splits)
    return Dataset(layout, train, oracle_train, held_out)


def without_pairs(dataset: Dataset, share: float, seed: int) -> Dataset:
    """A share of the minority's pairs leaves the training set. The judge keeps its images."""
    layout, train = dataset.layout, dataset.train
    rare = layout.pair(train[~layout.is_majority(train)]).unique()
    if not 0 < (n := round(share * len(rare))) < len(rare):
        raise InputError(
            f"--unseen {share} takes {n} of the {len(rare)} minority pairs. "
            "Give a share that takes some and leaves some."
        )
    gone = rare[torch.randperm(len(rare), generator=torch.Generator().manual_seed(seed))[:n]]
    have = tuple(torch.tensor(layout.have).index_fill(0, gone, 0).tolist())
    layout = replace(layout, unseen=tuple(sorted(gone.tolist())), have=have)
    stays = ~torch.isin(layout.pair(train), gone)
    names = tuple(compress(dataset.files, stays.tolist()))
    return replace(dataset, layout=layout, train=train[stays], files=names)


def load(choice: Choice, data_dir: Path | None = None, run: Path | None = None) -> Dataset:
    """The seed draws the training set, and nothing else. Own images are as `run` lists them."""
    choice, rng = settled(choice), torch.Generator().manual_seed(choice.seed)
    data_dir, is_own = Path(data_dir or default_data_dir()), choice.dataset not in BUILDERS
    if is_own:
        dataset = reader().load(choice, data_dir, rng, run, data=sys.modules[__name__])
    else:
        dataset = BUILDERS[choice.dataset](choice, data_dir, rng)
        dataset = swapped(dataset) if choice.swap else dataset
    layout, train = dataset.layout, dataset.train
    if isinstance(choice.corr, float) and layout.is_majority(train).all():
        raise InputError(f"--corr {choice.corr} leaves no minority image in {len(train):,}.")
    have = layout.have or tuple(layout.counts(train).flatten().tolist())
    dataset = replace(dataset, layout=replace(layout, have=have))
    if choice.unseen:
        dataset = without_pairs(dataset, choice.unseen, choice.seed)
    if is_own and choice.reader > 1:  # the folder still has the unseen pairs' images
        dataset = replace(dataset, layout=replace(dataset.layout, have=have))
    return dataset


def reader() -> ModuleType:
    """It is imported here, so that a run on a built-in set never loads it."""
    from support.own import dataset

    return dataset


def load_samples(path: Path, layout: Layout, is_indexed: bool = True) -> Split:
    """An .npz, or a labelled folder such as --sample writes, in a dataset's own terms."""
    images, x1, x2 = reader().read_samples(path, layout, is_indexed)
    return Split(x1, x2, torch.empty(len(x1), 0), images)


def picture(dataset: Dataset) -> Image.Image:
    """A row of random training images for each x1."""
    return preview.picture(dataset)


def main(argv: list[str] | None = None) -> None:
    preview.main(__doc__, load, argv)


if __name__ == "__main__":
    exit_on_error(main)
