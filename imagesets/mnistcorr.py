"""MNIST-Correlation (section 5.2): most even digits are clean, and most odd ones have a zigzag."""

import math
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from . import mnist
from .base import Choice, Dataset, InputError, Layout, Split, fixed_rng, rank_within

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


def biased(grey: Tensor, digit: Tensor, corr: float, rng: torch.Generator) -> Split:
    """Table 4: each majority pair has 20,000 images, and the minority comes on top of that."""
    usual = len(digit) // 3
    rare = math.floor(round(usual * (1 - corr) / corr, 6))
    order = torch.randperm(len(digit), generator=rng)
    pools = (order[digit[order] % 2 == parity] for parity in (0, 1))
    turn = torch.arange(usual + rare)  # below about 68%, that is more than there are, so some recur
    rows = torch.cat([pool[turn % len(pool)] for pool in pools])
    parity = digit[rows] % 2
    return cross_out(grey[rows], parity, parity ^ (turn >= usual).repeat(2), rng)


def balanced(grey: Tensor, digit: Tensor, rng: torch.Generator) -> Split:
    parity = digit % 2
    rank = rank_within(parity)
    rows = rank < parity.bincount().min() // 2 * 2
    return cross_out(grey[rows], parity[rows], rank[rows] % 2, rng)


def build(choice: Choice) -> Dataset:
    corr = 0.5 if choice.corr == "balanced" else float(choice.corr)
    if corr < 0.5:
        raise InputError(f"--corr {corr} makes the majority the smaller part. Use 0.5 or more.")
    (train, test), fixed = mnist.digits(choice), fixed_rng()
    names = ("even", "odd"), ("clean", "zigzag")
    return Dataset(
        Layout(("parity", "mark"), *names, pairing=(0, 1), channels=1, size=28, n_extra=4),
        train=biased(*train, corr, torch.Generator().manual_seed(choice.seed)),
        oracle_train=balanced(*train, fixed),
        held_out=balanced(*test, fixed),
    )
