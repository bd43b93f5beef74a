"""ProReGen+ for the GAN: our own stage II, on the backbone of gan.py. See beyond/plus.py.

Its heads have no biases and start as the identity. D_res adds scores of its own to the frozen
discriminator's, and the loss is relativistic, with R1.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import data
import gan
import metrics
from beyond.plus_vae import film
from data import Labels, Layout, Split
from gan import BOOST
from metrics import II, Count, Share, Weight
from vae import within_range

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ------------------------------------------------------------------------------------------------
# Settings

FEW_IMAGES = 200  # with a smaller minority, G_res's rate is lowered


@dataclass(frozen=True)
class Settings(gan.Settings):
    per_pair: II[Count] = 500  # the most images of one rare pair, to balance them
    relativistic: II[bool] = True  # D_res compares ŷ with a y of the same labels
    r1: II[Weight] = 2.0  # the weight of the R1 penalty on D_res
    m_error: II[Share] = 0.0  # Table 12's ablation: this share of γ is wrong in training
    head_blocks: II[Literal[1, 2]] = 2  # Table 14's ablation: with 1, the heads see only patches
    additive: II[bool] = True  # appendix F's ablation: G_res adds to the backbone's image
    frozen_discriminator: II[bool] = True  # our ablation: without it, D_res never asks D_mjr


def preset(name: str, dataset: str) -> Settings:
    """Where x2 is more than a colour, G_res needs a lower rate, and photos need less of R1."""
    s = Settings(**asdict(gan.preset(name, dataset)))
    return replace(
        s,
        steps2=1000,
        batch2={"demo": 8, "small": 16, "paper": 32}[name],
        lr_res=3e-3 if dataset == "cmnist" else 1.5e-3,
        lr_d_res=3e-3,
        r1=2.0 if dataset in ("cmnist", "mnistcorr") else 0.4,
    )


# ------------------------------------------------------------------------------------------------
# Networks


class Trunk(nn.Module):
    """The features that a head works from: those of each 3 × 3 patch, and then their context.

    It works on y + 1, in which black is 0, and has no biases. That keeps a black background black.
    """

    def __init__(self, layout: Layout, s: Settings, width: int) -> None:
        super().__init__()
        self.has_context = s.head_blocks == 2
        channels, side = layout.channels, layout.size // 4  # the context's map is a quarter as wide
        self.local = nn.Conv2d(channels, width, 3, 1, 1, bias=False, padding_mode="replicate")
        self.down = nn.Conv2d(width, width, kernel_size=4, stride=4, bias=False)
        self.position = nn.Parameter(torch.zeros(width, side, side))
        self.context = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.mix = nn.Conv2d(width, width, 1, bias=False)

    def patches(self, y: Tensor, gain: Tensor | int = 1) -> Tensor:
        return F.leaky_relu(self.local(y + 1) * gain, 0.2)  # (B, width, H, W)

    def add_context(self, h: Tensor) -> Tensor:
        """A patch cannot tell hair from a dark wall, so it is told what lies around it."""
        if self.has_context:
            coarse = F.leaky_relu(self.down(h) + BOOST * self.position, 0.2)  # (B, width, H/4, W/4)
            h = h + F.interpolate(self.context(coarse), scale_factor=4, mode="bilinear")
        return F.leaky_relu(self.mix(h), 0.2)  # (B, width, H, W)


class ResidualGenerator(nn.Module):
    """G_res: a small network that replaces an image's x2. It starts as the identity.

    ŷ = y_mjr · gain(old x2) + change(y_mjr, old x2, new x2) + zigzag + noise(new x2)
    """

    def __init__(self, layout: Layout, s: Settings, width: int = 24) -> None:
        super().__init__()
        self.layout, self.additive, self.trunk = layout, s.additive, Trunk(layout, s, width)
        self.old_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.new_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.image_film = nn.Parameter(torch.zeros(layout.n2, layout.channels))
        self.noise_scales = nn.Parameter(torch.zeros(layout.n2, 2))
        self.zigzag = nn.Parameter(torch.zeros(layout.lanes, layout.channels, layout.size))
        self.to_pixels = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.to_pixels.weight)

    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        old, new = (-gamma).relu(), gamma.relu()  # γ = new - old, and both are one-hot: (B, n2)
        h = self.trunk.patches(y_mjr, film(old, self.old_film))  # (B, width, H, W)
        h = self.trunk.add_context(h)
        change = self.to_pixels(h * film(new, self.new_film))  # (B, C, H, W)
        kept = (y_mjr + 1) * film(old, self.image_film) if self.additive else 0
        return within_range(kept + change + self.draw_zigzag(x) + self.draw_noise(y_mjr, new) - 1)

    def draw_zigzag(self, x: Labels) -> Tensor:
        """Learnt pixels along the line between a zigzag's end points. They are 0 on other sets."""
        lanes = self.layout.line(x)  # (B, lanes, H, W): strips that run parallel to the line
        return torch.einsum("blhw,lcw->bchw", lanes, BOOST * self.zigzag)  # (B, C, H, W)

    def draw_noise(self, y_mjr: Tensor, new: Tensor) -> Tensor:
        """A function of y_mjr cannot make fresh noise, so each x2 learns its amount."""
        gaussian, impulse = (new @ self.noise_scales).T[:, :, None, None, None]  # each (B, 1, 1, 1)
        n = torch.randn_like(y_mjr)
        return gaussian * n + impulse * n**3 / 2  # n³ is small at most pixels, and large at a few


class Projection(nn.Linear):
    """A projection discriminator's last layer: an unconditional score, plus that of the new x2."""

    def logit(self, h: Tensor, gamma: Tensor) -> Tensor:
        pooled = 10 * h.mean((2, 3))  # averages over an image differ little, so they are magnified
        scores = self(pooled)  # (B, 1 + n2)
        return scores[:, 0] + (scores[:, 1:] * gamma.relu()).sum(1)  # (B,)


class ResidualDiscriminator(nn.Module):
    """D_res. As in Eq. 5, it turns a minority image into one that the frozen D_mjr can judge.

        logit of the image   = weight · D_mjr(y + change(y, γ)) + D_res's own score
        logit of its patches = a patch discriminator's score

    Eq. 5 has D_mjr alone. But its scores are erratic on images unlike the majority, so
    their weight is learnt from zero, and D_res adds scores of its own.
    """

    def __init__(self, layout: Layout, s: Settings, width: int = 32) -> None:
        super().__init__()
        self.trunk = Trunk(layout, s, width)
        self.gamma_film = nn.Linear(layout.n2, width, bias=False)
        self.to_pixels = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.to_pixels.weight)
        self.frozen_weight = nn.Parameter(torch.zeros(()))
        self.image_score = Projection(width, 1 + layout.n2)
        self.patch_score = Projection(width, 1 + layout.n2)
        # The trunk has no biases, so it confuses a dim stroke with a thin one. This layer has one.
        self.patch_layer = nn.Conv2d(width, width, 1)

    def forward(self, y: Tensor, gamma: Tensor, x: Labels, D_mjr: Callable) -> Tensor:
        patches = self.trunk.patches(y)  # (B, width, H, W)
        h = self.trunk.add_context(patches)
        change = self.to_pixels(h * self.gamma_film(gamma)[:, :, None, None])  # (B, C, H, W)
        y_mjr = within_range(y + change)  # the image's "majority version"
        weight = 0.3 * self.frozen_weight  # D_mjr's logits are large, so the weight grows slowly
        of_image = weight * D_mjr(y_mjr) + self.image_score.logit(h, gamma)  # (B,)
        # A score of whole images can memorise a small minority. One of 3 × 3 patches cannot.
        of_patches = self.patch_score.logit(F.leaky_relu(self.patch_layer(patches), 0.2), gamma)
        return torch.stack([of_image, of_patches], dim=1)  # (B, 2) logits of "real"


class Model(gan.ProReGen):
    def heads(self, layout: Layout, s: Any) -> gan.GAN:
        return gan.GAN(ResidualGenerator(layout, s), ResidualDiscriminator(layout, s))


# ------------------------------------------------------------------------------------------------
# Training


def misread(x: Labels, share: float, n1: int) -> Labels:
    """Table 12's error in m: a share of the batch has its x1 moved to another value."""
    is_wrong = torch.arange(len(x), device=x.x1.device) < round(share * len(x))
    return replace(x, x1=(x.x1 + is_wrong * torch.randint_like(x.x1, 1, n1)) % n1)


def train_heads(model: Model, minority: Split, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same game, on the minority, between the heads around the frozen backbone."""
    mjr, res = model.mjr, model.res
    opt_g, opt_d = gan.adam(res.G), gan.adam(res.D)
    # At its full rate, G_res would overfit the shapes of a very small minority.
    lr_res = s.lr_res * min(1, len(minority) / FEW_IMAGES) ** 0.5

    @run.compiled
    def step(x: Split, decay: float, with_r1: bool) -> gan.Losses:
        gamma = gan.residual(model.m, misread(x, s.m_error, model.layout.n1))

        def D_mjr(y_mjr: Tensor) -> Tensor | int:
            return mjr.D(y_mjr, mjr.c(x)) if s.frozen_discriminator else 0

        def D(y: Tensor) -> Tensor:  # Eq. 5
            return res.D(y, gamma, x, D_mjr)

        y = data.to_float(x.images).requires_grad_(with_r1)
        y_hat = res.G(mjr.sample(x), gamma, x)  # Eq. 6. On G_mjr's finished image
        real, fake = D(y), D(y_hat.detach())
        # A relativistic loss (Jolicoeur-Martineau, 2018). A real and a fake image have
        # the same labels, so in the difference of their logits, D_mjr's offset for x1 cancels.
        w = int(s.relativistic)
        loss_d = gan.discriminator_loss(real - w * fake, fake - w * real)
        penalty = gan.R1_EVERY * s.r1 * gan.r1_penalty(real, y) if with_r1 else 0
        gan.descend(opt_d, loss_d + penalty, s.lr_d_res * decay)
        loss_g = gan.generator_loss(D(y_hat) - w * real.detach())
        gan.descend(opt_g, loss_g, lr_res * decay)
        res.update_average(s.ema)
        return {"loss_g": loss_g, "loss_d": loss_d}

    for i in run.steps("II", s.steps2, opt_g, opt_d):
        with_r1 = s.r1 > 0 and i % gan.R1_EVERY == 0
        run.log(step(minority.draw(s.batch2), gan.falling(i, s.steps2), with_r1))
