"""Colored-MNIST (section 5.1): x1 is the digit, x2 the colour, and colour i goes with digit i."""

import torch
from torch import Tensor

from . import mnist
from .base import Choice, Dataset, Layout, Split, deal, fixed_rng, rank_within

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
SIGMA = 0.005  # how far one image's colour strays from the palette's
IMAGES = 55_000  # Table 3


def paint(grey: Tensor, digit: Tensor, colour: Tensor, rng: torch.Generator) -> Split:
    rgb = torch.tensor(PALETTE)[colour] + SIGMA * torch.randn(len(grey), 3, generator=rng)
    images = rgb.clamp(0, 1)[:, :, None, None] * grey[:, None]  # (N, 3, 28, 28), black stays black
    return Split(digit, colour, torch.empty(len(grey), 0), images.to(torch.uint8))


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


def build(choice: Choice) -> Dataset:
    train, test = mnist.digits(choice)
    names, fixed = tuple("0123456789"), fixed_rng()
    corr = 0.0 if choice.corr == "balanced" else float(choice.corr)
    return Dataset(
        Layout(("digit", "colour"), names, names, tuple(range(10)), channels=3, size=28),
        train=paint_biased(*train, corr, torch.Generator().manual_seed(choice.seed)),
        oracle_train=paint_balanced(*train, fixed),
        held_out=paint_balanced(*test, fixed),
    )
