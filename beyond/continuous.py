"""ProReGen with continuous attributes, which the paper's conclusion proposes and does not try.

A digit's hue x2 follows its slant x1 along a curve, except in a few strays. So m(x1) is a real
regression, and γ = x2 - m(x1) is a number. There is no majority or minority: stage I weighs an
image by how small its γ is, and stage II by how rare. Nothing says which images are the strays.

    python -m beyond.continuous                     # train, score and draw; repeat it to resume
    python -m beyond.continuous --method naive      # a rival; the other is reweight
    python -m beyond.continuous --sample RUN --x1 0.4 --x2 -0.8

The backbone, the loss and both training loops are those of vae.py.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import metrics
import vae
from beyond import continuous_files, slanted
from beyond.plus_vae import film
from data import Labels, Layout, Split
from metrics import II, Count, Sampling, Weight

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ------------------------------------------------------------------------------------------------
# Settings

KNOTS = 9  # points from -1 to 1, between which a network interpolates what it learns
BIN = 0.1  # the width of a bin of γ, in which images are counted


@dataclass(frozen=True)
class Settings(vae.Settings):
    """Each setting is also a flag. Those marked II affect stage II alone."""

    method: Literal["proregen", "naive", "reweight"] = "proregen"  # or one of its two rivals
    model: str = "continuous"
    dataset: str = slanted.NAME
    size: Literal[28] = 28  # type: ignore[assignment]
    images: int = 30_000  # in the training set
    strays: Count = 150  # so many of them have any hue at all
    degree: Literal[0, 1, 3, 5, 7] = 5  # of the polynomial m. A straight line, 1, spoils it
    evenness: Weight = 0.5  # reweight draws an image by its rarity to this power
    steps1: Count = 5000
    steps2: II[Count] = 600
    samples: Sampling[metrics.Samples] = 3600


PRESETS = {
    "demo": Settings(preset="demo", images=8000, width=16, steps1=1500, steps2=400, samples=1000),
    "small": Settings(),
    "paper": Settings(preset="paper", width=64, lr=1e-3, steps1=15_000, steps2=2000),
}


# ------------------------------------------------------------------------------------------------
# m(x1) and γ (Eq. 2)


def powers(x1: Tensor, n: int) -> Tensor:
    return torch.stack([x1**i for i in range(n)], dim=1)  # (B, n): 1, x1, x1², ...


def closeness(gamma: Tensor) -> Tensor:
    """An image's weight in stage I: 1 on the curve, and nearly 0 far outside the usual scatter."""
    sigma = 1.4826 * gamma.abs().median()  # a standard deviation that strays do not inflate
    return (-(gamma / (3 * sigma)).square() / 2).exp()


def rarity(gamma: Tensor) -> Tensor:
    """An image's weight in stage II: one over the number of images with about the same γ."""
    _, bins, counts = (gamma / BIN).round().unique(return_inverse=True, return_counts=True)
    return 1 / counts[bins]


def fit_m(x: Labels, degree: int) -> Tensor:
    """m(x1) = E[x2 | x1], as a polynomial's coefficients, by iteratively re-weighted least squares.

    Each fit weighs an image by its closeness to the fit before, so strays soon count for nothing.
    """
    terms, weight = powers(x.x1, degree + 1), torch.ones(len(x))  # (N, degree + 1) and (N,)
    for _ in range(6):
        weighted = terms.T * weight
        m = torch.linalg.solve((weighted @ terms).double(), (weighted @ x.x2).double()).float()
        weight = closeness(residual(m, x))
    return m


def residual(m: Tensor, x: Labels) -> Tensor:
    """γ = x2 - m(x1): how far a hue lies from the usual one for that slant."""
    return x.x2 - powers(x.x1, len(m)) @ m  # (B,)


def soft_one_hot(value: Tensor) -> Tensor:
    """A number from -1 to 1 as a network's input: it is shared between its two nearest knots."""
    knots = torch.linspace(-1, 1, KNOTS, device=value.device)
    distance = (value.clamp(-1, 1)[:, None] - knots).abs() * (KNOTS - 1) / 2  # in knots
    return (1 - distance).relu()  # (B, KNOTS), and each row sums to 1


# ------------------------------------------------------------------------------------------------
# Networks


class Head(nn.Module):
    """G_res and E_res: a small network that moves an image's x2 from `old` to `new`.

        out = y + to_pixels(features(y, old) · (gain(new) - gain(old)))

    Where γ is 0, old and new are the same, so it is the identity whatever its weights are.
    """

    def __init__(self, layout: Layout, width: int = 24) -> None:
        super().__init__()
        self.old_film = nn.Parameter(torch.zeros(KNOTS, width))
        self.gain = nn.Linear(KNOTS, width, bias=False)
        self.local = nn.Conv2d(layout.channels, width, 3, 1, 1, bias=False)
        self.mix = nn.Conv2d(width, width, 1, bias=False)
        self.to_pixels = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.to_pixels.weight)

    def forward(self, y: Tensor, old: Tensor, new: Tensor) -> Tensor:
        old, new = soft_one_hot(old), soft_one_hot(new)  # each (B, KNOTS)
        h = self.local(y + 1) * film(old, self.old_film)  # in y + 1, black is 0 and stays so
        h = self.mix(F.leaky_relu(h, 0.2))  # (B, width, H, W)
        gain = vae.BOOST * self.gain(new - old)[:, :, None, None]  # (B, width, 1, 1)
        return vae.within_range(y + self.to_pixels(h * gain))


class ProReGen(nn.Module):
    """The backbone, which is given the slant alone, with a head on each of its networks."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.register_buffer("m", torch.zeros(s.degree + 1))
        self.mjr = vae.Backbone(layout, s, self.slant, KNOTS)
        self.res = nn.ModuleDict({"G": Head(layout), "E": Head(layout)})

    @staticmethod
    def slant(x: Labels) -> Tensor:
        return soft_one_hot(x.x1)

    def usual(self, x: Labels) -> Tensor:
        return powers(x.x1, len(self.m)) @ self.m  # m(x1), which is x2 - γ

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        """Eq. 4: the backbone draws the usual hue, and G_res moves that by γ."""
        return self.res["G"](self.mjr.decode(z, x), self.usual(x), x.x2)

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 4: E_res moves the hue back, which makes an image that the frozen E_mjr knows."""
        return self.mjr.encode(self.res["E"](y, x.x2, self.usual(x)), x)

    def sample(self, x: Labels) -> Tensor:
        return self.res["G"](self.mjr.sample(x), self.usual(x), x.x2).clamp(-1, 1)


class Rival(nn.Module):
    """The same backbone, given both attributes, with no heads."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.register_buffer("m", torch.zeros(s.degree + 1))
        self.mjr = vae.Backbone(layout, s, self.both, 2 * KNOTS)

    @staticmethod
    def both(x: Labels) -> Tensor:
        return torch.cat([soft_one_hot(x.x1), soft_one_hot(x.x2)], dim=1)

    def sample(self, x: Labels) -> Tensor:
        return self.mjr.sample(x)


# ------------------------------------------------------------------------------------------------
# Training


def by_weight(images: Split, weight: Tensor, device: torch.device) -> vae.Draw:
    """It draws batches in which an image's chance is in proportion to its weight."""
    images, weight = images.to(device), weight.to(device)
    return lambda n: images[weight.multinomial(n, replacement=True)]


def train(model: Any, images: Split, s: Settings, run: metrics.Run) -> None:
    """Section 4.1, with weights in place of the majority and the minority."""
    model.m.copy_(m := fit_m(images, s.degree))  # Eq. 2
    gamma = residual(m, images)
    vae.train_backbone(model.mjr, by_weight(images, closeness(gamma), run.device), s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)
    terms, draw = partial(vae.elbo_terms, model, s=s), by_weight(images, rarity(gamma), run.device)
    vae.train_heads(model, terms, draw, s, run)


def train_rival(model: Rival, images: Split, s: Settings, run: metrics.Run) -> None:
    """For the steps of both stages. Naive training draws every image equally often."""
    model.m.copy_(m := fit_m(images, s.degree))
    weight = rarity(residual(m, images)) ** (s.evenness if s.method == "reweight" else 0)
    draw = by_weight(images, weight, run.device)
    vae.train_backbone(model.mjr, draw, s.steps1 + s.steps2, s, run)


# ------------------------------------------------------------------------------------------------
# Command line


def preset(method: Any, name: str, dataset: str) -> Settings:
    return replace(PRESETS[name], method=method)


def script(method: str | None) -> metrics.Script:
    """The flags, the run's folder, the scores and the pictures."""
    is_rival = method in ("naive", "reweight")
    return metrics.Script(
        partial(preset, method if is_rival else "proregen"),
        Rival if is_rival else ProReGen,
        train_rival if is_rival else train,
        continuous_files.TASK,
        options=continuous_files.Options,
        unused=continuous_files.UNUSED | ({"batch2", "lr_res"} if is_rival else set()),
        has_stage_two=not is_rival,
    )


main = partial(continuous_files.main, script)

if __name__ == "__main__":
    metrics.exit_on_error(main)
