"""Slanted digits, for beyond/continuous.py: how they are made, and how samples of them are scored.

x1 is a digit's slant and x2 its hue. Both run from -1 to 1, and both can be measured from the
pixels, so the set needs no oracle.
"""

import math

import data
import metrics
from data import Labels, Layout, Split
from support.show import Scores

import torch
import torch.nn.functional as F
from torch import Tensor

NAME = "slanted"
LAYOUT = Layout(("slant", "hue"), (), (), (), channels=3, size=28)
SHEAR = 0.5  # pixels to the right for each pixel upwards, at a slant of 1
THIRD = 2 * math.pi / 3  # of the colour wheel. Hue turns by this from red to green, and to blue.
NOISE = 0.03  # the scatter of the usual hues about the curve
RARE = 0.3  # a combination is rare if its hue is further than this from the curve
RIGHT = 0.15, 0.1  # a sample is right if its slant and its hue are within these of those asked for

# ------------------------------------------------------------------------------------------------
# Making the images, and measuring them


def curve(x1: Tensor) -> Tensor:
    """The usual hue of each slant. No model is told this."""
    return (1.5 * x1).tanh()


def slant_of(grey: Tensor) -> Tensor:
    """From the second moments of (N, H, W): how far the ink moves right as it goes up."""
    ink = grey / grey.sum((1, 2), keepdim=True).clamp(min=1e-6)
    at = torch.arange(grey.shape[1])
    up, right = (x - (ink * x).sum((1, 2), keepdim=True) for x in (-at[:, None], at))
    return (ink * up * right).sum((1, 2)) / (ink * up**2).sum((1, 2)).clamp(min=1e-6) / SHEAR


def sheared(grey: Tensor, x1: Tensor) -> Tensor:
    """To the slant x1, whichever slant the writer gave each digit."""
    affine = torch.eye(2, 3).repeat(len(grey), 1, 1)
    affine[:, 0, 1] = SHEAR * (x1 - slant_of(grey))
    grid = F.affine_grid(affine, list(grey[:, None].shape), align_corners=False)
    return F.grid_sample(grey[:, None], grid, align_corners=False)[:, 0]


def colour_of(x2: Tensor) -> Tensor:
    """(N, 3) from 0 to 1: red at -1, green at 0 and blue at 1, all equally bright."""
    return (1 + (THIRD * (x2[:, None] - torch.tensor([-1, 0, 1]))).cos()) / 2


def hue_of(images: Tensor) -> Tensor:
    """From the angle of each image's mean colour on the colour wheel."""
    red, green, blue = images.float().mean((2, 3)).T
    return torch.atan2(math.sqrt(3) * (blue - red), 2 * green - red - blue) / THIRD


def painted(digits: Tensor, x: Labels, rng: torch.Generator) -> Split:
    """A random one of these uint8 digits for each label. None recurs before it must."""
    rows = torch.randperm(len(digits), generator=rng)[torch.arange(len(x)) % len(digits)]
    images = colour_of(x.x2)[:, :, None, None] * sheared(digits[rows].float(), x.x1)[:, None]
    return Split(x.x1, x.x2, x.extra, images.round().byte())


def labels(x1: Tensor, x2: Tensor) -> Labels:
    return Labels(x1, x2, torch.empty(len(x1), 0))


def combinations(n: int, strays: int, rng: torch.Generator) -> Labels:
    """Slants are uniform. Hues follow the curve, except in the strays, where they are uniform."""
    x1, any_hue = 2 * torch.rand(2, n, generator=rng) - 1
    usual = (curve(x1) + NOISE * torch.randn(n, generator=rng)).clamp(-1, 1)
    return labels(x1, torch.where(torch.randperm(n, generator=rng) < strays, any_hue, usual))


def is_rare(x: Labels) -> Tensor:
    return (x.x2 - curve(x.x1)).abs() > RARE


# ------------------------------------------------------------------------------------------------
# Scores


def to_ask_for(n: int) -> dict[str, Labels]:
    """n usual and n rare combinations, which are the same for every run."""
    anywhere = combinations(4 * n + 20, 4 * n + 20, rng := data.fixed_rng())
    return {"majority": combinations(n, 0, rng), "minority": anywhere[is_rare(anywhere)][:n]}


def shapes(images: Tensor) -> Tensor:
    """Each digit without its hue and its slant, at 14 × 14, so that only its variety is judged."""
    upright = sheared(images.float().mean(1), torch.zeros(len(images)))
    return F.normalize(F.avg_pool2d(upright, 2).flatten(1))


def scores_of(samples: Split, real: Split) -> Scores:
    slant = slant_of(samples.images.float().mean(1))
    errors = (slant - samples.x1).abs(), (hue_of(samples.images) - samples.x2).abs()
    right1, right2 = (error < limit for error, limit in zip(errors, RIGHT, strict=True))
    means = {"correctness": right1 & right2, "x1_correctness": right1, "x2_correctness": right2}
    means |= {"x1_error": errors[0], "x2_error": errors[1]}
    scores: Scores = {name: float(values.double().mean()) for name, values in means.items()}
    scores["interval"] = metrics.wilson_interval(scores["correctness"], len(samples))
    features = shapes(real.images), shapes(samples.images[: len(real)])
    density, coverage = metrics.density_coverage(*features)
    scores |= {"frechet": metrics.frechet_distance(*features), "coverage": coverage}
    counts = {"n_judged": len(samples), "n_generated": len(real), "n_real": len(real)}
    return scores | {"density": density} | counts


def score(samples: Split, train: Split, digits: Tensor, held_out: Tensor) -> Scores:
    """Against held-out digits with the same labels, and beside what other real digits score."""
    rng, n = data.fixed_rng(), min(len(held_out), metrics.MAX_COMPARED)
    reference, perfect = painted(held_out, samples[:n], rng), painted(digits, samples, rng)
    ours, real = scores_of(samples, reference), scores_of(perfect, reference)
    for scores, images in (ours, samples.images[:n]), (real, reference.images):
        scores["memorisation"] = metrics.memorisation(images, train.images)
    return ours | {"real": real}
