"""ProReGen+ for the VAE: our own heads, with the backbone and the loss of vae.py.

They have no biases, start as the identity, and know the old x2 apart from the new. See
beyond/plus.py.
"""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import metrics
import vae
from data import Labels, Layout, Split
from metrics import II, Count
from vae import BOOST, within_range

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Settings(vae.Settings):
    per_pair: II[Count] = 500  # the most images of one rare pair, to balance them
    additive: II[bool] = True  # appendix F's ablation: a head adds to the image that it is given


def preset(name: str, dataset: str) -> Settings:
    return Settings(**asdict(vae.preset(name, dataset)))


def film(x2: Tensor, W: Tensor) -> Tensor:
    """FiLM with no shift (Perez et al., 2018): a one-hot x2 picks a gain for each channel."""
    return 1 + BOOST * (x2 @ W)[:, :, None, None]  # (B, channels, 1, 1), and 1 at first


class Head(nn.Module):
    """G_res and E_res: a small network that replaces an image's x2. It starts as the identity.

        out = y · gain(old x2) + change(y, old x2, new x2) + zigzag

    It works on y + 1, in which black is 0, and has no biases. That keeps a black background black.
    """

    def __init__(self, layout: Layout, s: Settings, width: int = 24) -> None:
        super().__init__()
        self.layout, self.additive = layout, s.additive
        channels, side = layout.channels, layout.size // 4  # the context's map is a quarter as wide
        self.old_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.new_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.image_film = nn.Parameter(torch.zeros(layout.n2, channels))
        self.zigzag = nn.Parameter(torch.zeros(layout.lanes, channels, layout.size))
        self.local = nn.Conv2d(channels, width, 3, 1, 1, bias=False, padding_mode="replicate")
        self.down = nn.Conv2d(width, width, kernel_size=4, stride=4, bias=False)
        self.position = nn.Parameter(torch.zeros(width, side, side))
        self.context = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.mix = nn.Conv2d(width, width, 1, bias=False)
        self.to_pixels = nn.Conv2d(width, channels, 1, bias=False)
        nn.init.zeros_(self.to_pixels.weight)

    def forward(self, y: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        old, new = (-gamma).relu(), gamma.relu()  # γ = new - old, and both are one-hot: (B, n2)
        h = F.leaky_relu(self.local(y + 1) * film(old, self.old_film), 0.2)  # (B, width, H, W)
        h = self.add_context(h)
        change = self.to_pixels(h * film(new, self.new_film))  # (B, C, H, W)
        kept = (y + 1) * film(old, self.image_film) if self.additive else 0
        return within_range(kept + change + self.draw_zigzag(x) - 1)

    def add_context(self, h: Tensor) -> Tensor:
        """A 3 × 3 patch cannot tell hair from a dark wall, so it is told what lies around it."""
        coarse = F.leaky_relu(self.down(h) + BOOST * self.position, 0.2)  # (B, width, H/4, W/4)
        around = F.interpolate(self.context(coarse), scale_factor=4, mode="bilinear")
        return F.leaky_relu(self.mix(h + around), 0.2)  # (B, width, H, W)

    def draw_zigzag(self, x: Labels) -> Tensor:
        """Learnt pixels along the line between a zigzag's end points. They are 0 on other sets."""
        lanes = self.layout.line(x)  # (B, lanes, H, W): strips that run parallel to the line
        return torch.einsum("blhw,lcw->bchw", lanes, BOOST * self.zigzag)  # (B, C, H, W)


class Model(vae.ProReGen):
    def heads(self, layout: Layout, s: Any) -> nn.ModuleDict:
        return nn.ModuleDict({"G": Head(layout, s), "E": Head(layout, s)})

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 4: E_res undoes γ, so it is given the opposite one."""
        return self.mjr.encode(self.res["E"](y, -vae.residual(self.m, x), x), x)


def train_heads(model: Model, minority: Split, s: Settings, run: metrics.Run) -> None:
    vae.train_heads(model, partial(vae.elbo_terms, model, s=s), minority.draw, s, run)
