"""ProReGen-GAN (section 4.3): a conditional GAN that can draw the pairs it has hardly seen.

Stage I learns the backbone, a GAN conditioned on x1, from the majority. Stage II freezes it and
learns two small heads, conditioned on γ = x2 - m(x1), from the minority.

    python gan.py --dataset cmnist --corr 0.99      # train, score and draw; repeat it to resume
    python gan.py --sample RUN --x1 7 --x2 blue --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import data
import metrics
from data import Labels, Layout, Split
from metrics import II, Count, Sampling, Share

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

# ------------------------------------------------------------------------------------------------
# Settings


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """Each setting is also a flag. Those marked II affect stage II alone."""

    model: str = "gan"
    latent: int = 32  # length of z
    styles: Count = 0  # if above 0, z also holds a one-hot choice among this many styles of its x1
    width_g: int = 32  # channels of the layer next to the image; they double with each step away
    width_d: int = 32
    two_colours: bool = True  # G draws a figure on a plain ground, as a mask between two colours
    steps1: Count = 5000
    batch1: int = 32
    lr_g: float = 2e-3
    lr_d: float = 1e-3
    ema: Share = 0.99  # samples come from this moving average of the backbone's weights
    steps2: II[Count] = 2000
    batch2: II[int] = 8
    width_res: II[Literal[16, 32, 64]] = 32  # of G_res's first block; the second has half as many
    groups: II[Literal[1, 8]] = 1  # of their norm. In small groups it would erase a digit's colour
    gate_boost: II[float] = 4.0  # their gates learn this many times as fast as their other weights
    for_photos: II[bool] = False  # the heads have skips, and a 3 × 3 last layer
    lr_res: II[float] = 2e-3
    lr_d_res: II[float] = 2e-3
    few_images: II[Count] = 150  # a departure: with a smaller minority, D_res has an R1 penalty
    spread: Sampling[float] = 0.9  # a departure: truncation. It scales z, as rare z draw badly


DEMO = Settings(preset="demo", width_g=16, width_d=16, steps1=1800, spread=0.7)
PAPER = Settings(preset="paper", latent=144, width_g=128, width_d=64, lr_g=1e-3, lr_d=5e-4)
PAPER = replace(PAPER, steps1=6000, samples=25_000, features="inception")
PRESETS = {
    "demo": replace(DEMO, steps2=1500, batch2=16, lr_res=4e-3, lr_d_res=4e-3, samples=2000),
    "small": Settings(),
    "paper": replace(PAPER, steps2=6000, lr_res=4e-3, lr_d_res=4e-3),
}


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for Colored-MNIST. As in the paper, another set may have other heads."""
    if dataset == "cmnist":
        return PRESETS[name]
    s = replace(PRESETS[name], dataset=dataset, two_colours=False, groups=8)
    if name != "demo":
        s = replace(s, steps2=1500, batch2=16, lr_res=2e-3, lr_d_res=2e-3)
    if dataset == "mnistcorr":
        return replace(s, styles=32, spread=0.7)
    s = replace(s, for_photos=True, gate_boost=10.0, steps1=30_000 if name == "paper" else s.steps1)
    if dataset == "ccifar":
        return replace(s, width_res=64, lr_res=1e-3, lr_d_res=1e-3)
    return replace(s, lr_res=1.5e-3, lr_d_res=1.5e-3)


# ------------------------------------------------------------------------------------------------
# m(x1) and γ (Eq. 2)

Condition = Callable[[Labels], Tensor]  # it turns labels into a network's input c, (B, n_c)


def one_hot(x: Tensor, n: int) -> Tensor:
    return F.one_hot(x, n).float()  # (B, n)


def x1_of(layout: Layout, x: Labels) -> Tensor:
    """Stage I's condition: x1 alone."""
    return one_hot(x.x1, layout.n1)


def fit_m(majority: Labels, layout: Layout) -> Tensor:
    """m(x1) = E[x2 | x1] over the majority. With x2 one-hot, that is a table of shares.

    In the majority each x1 has one x2, so here m is a fixed pairing: each row holds a single 1.
    In beyond/continuous.py, m is a real regression.
    """
    counts = layout.counts(majority)  # (n1, n2)
    return counts / counts.sum(1, keepdim=True)


def residual(m: Tensor, x: Labels) -> Tensor:
    """γ = x2 - m(x1): zero on the majority; elsewhere +1 at the x2 asked for, -1 at the usual."""
    return one_hot(x.x2, m.shape[1]) - m[x.x1]  # (B, n2)


# ------------------------------------------------------------------------------------------------
# Stage I networks: "DCGAN-like" in appendix D, and ours in their details

# Adam moves every weight at about the same pace. So a weight that is multiplied by this factor,
# or whose input is, takes effect that many times sooner.
BOOST = 4


def doublings(size: int) -> int:
    """How often the generator doubles its map: 28 pixels grow from 7, and 32 or 64 from 4."""
    return (size // 4).bit_length() - 1


class Generator(nn.Module):
    def __init__(self, layout: Layout, s: Settings, n_c: int) -> None:
        super().__init__()
        n = doublings(layout.size)
        widths = [s.width_g * 2**i for i in reversed(range(n))]
        widths.append(1 if s.two_colours else layout.channels)
        side = layout.size // 2**n
        first = (widths[0], side, side)
        n_z = s.latent + s.styles * layout.n1
        self.layers = nn.Sequential(nn.Linear(n_z + n_c, math.prod(first)))
        self.layers.append(nn.Unflatten(1, first))
        for c_in, c_out in pairwise(widths):
            self.layers.extend([nn.BatchNorm2d(c_in), nn.ReLU()])
            self.layers.append(nn.ConvTranspose2d(c_in, c_out, 4, 2, 1))
        self.colours = nn.Linear(n_c + s.width_g, 2 * layout.channels) if s.two_colours else None

    def forward(self, z: Tensor, c: Tensor) -> Tensor:
        h, last = self.layers[:-1](torch.cat([z, c], dim=1)), self.layers[-1]
        if self.colours is None:
            return last(h).tanh()  # (B, C, H, W)
        # Ours: two colours are chosen for the whole image, so that its strokes are even in colour.
        colours = self.colours(torch.cat([BOOST * c, h.mean((2, 3))], dim=1)).tanh()
        ground, figure = colours[:, :, None, None].chunk(2, dim=1)  # each (B, C, 1, 1)
        return torch.lerp(ground, figure, last(h).sigmoid())


class Discriminator(nn.Module):
    def __init__(self, layout: Layout, s: Settings, n_c: int) -> None:
        super().__init__()
        widths = [layout.channels, s.width_d, 2 * s.width_d, 4 * s.width_d]
        self.layers = nn.Sequential()
        for c_in, c_out in pairwise(widths):
            self.layers.extend([nn.Conv2d(c_in, c_out, 4, 2, 1), nn.LeakyReLU(0.2)])
        self.score = nn.Linear(widths[-1] * (layout.size // 8) ** 2, 1 + n_c)

    def forward(self, y: Tensor, c: Tensor) -> Tensor:
        # A projection discriminator: an unconditional score, plus the one that c selects.
        scores = self.score(self.layers(y).flatten(1))  # (B, 1 + n_c)
        return scores[:, 0] + (scores[:, 1:] * c).sum(1)  # (B,) logits of "real"


class GAN(nn.Module):
    """Two networks that train against each other, and the average of G that is sampled from."""

    def __init__(self, G: nn.Module, D: nn.Module) -> None:
        super().__init__()
        self.G, self.D, self.G_ema = G, D, deepcopy(G)

    def update_average(self, ema: float) -> None:
        average = self.G_ema.state_dict()
        for name, weight in self.G.state_dict().items():
            if weight.is_floating_point():
                average[name].lerp_(weight, 1 - ema)


class Backbone(GAN):
    """An ordinary conditional GAN. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        super().__init__(Generator(layout, s, n_c), Discriminator(layout, s, n_c))
        self.layout, self.s, self.c = layout, s, c

    def z(self, x: Labels, spread: float = 1.0) -> Tensor:
        z = spread * torch.randn(len(x), self.s.latent, device=x.x1.device)
        if not (styles := self.s.styles):
            return z
        # Ours: a continuous z can move a thin mark only by fading it out, which leaves images with
        # no mark. A discrete style can jump from one position to another.
        style = styles * x.x1 + torch.randint_like(x.x1, styles)
        return torch.cat([z, BOOST * one_hot(style, styles * self.layout.n1)], dim=1)

    def sample(self, x: Labels) -> Tensor:
        return self.G_ema(self.z(x, self.s.spread), self.c(x))


# ------------------------------------------------------------------------------------------------
# Stage II networks (appendix D)


class GatedBlock(nn.Module):
    """Convolution, group norm and a (leaky) ReLU, as in Table 7. Photos have Table 10's skip too.

    Departure: the tables give γ as more input channels. Here x1 and γ gate the channels instead.
    That turns one colour into another with one product, and all pairs share what an x2 teaches.
    """

    def __init__(self, c_in: int, c_out: int, n_c: int, s: Settings) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(c_in, c_out, 3, 1, 1), nn.GroupNorm(s.groups, c_out)
        self.W, self.boost = nn.Parameter(torch.zeros(n_c, c_out)), s.gate_boost
        self.skip = nn.Conv2d(c_in, c_out, 1) if s.for_photos else None

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        gate = 1 + self.boost * (c @ self.W)[:, :, None, None]  # (B, c_out, 1, 1), and 1 at first
        out = F.leaky_relu(self.norm(self.conv(h)) * gate, 0.2)
        return out if self.skip is None else out + self.skip(h)


class Head(nn.Module):
    """An image in, and an image out. It is G_res, and with its widths reversed it is D_res."""

    def __init__(self, layout: Layout, s: Settings, widths: list[int]) -> None:
        super().__init__()
        self.layout, n_c = layout, layout.n1 + layout.n2
        self.ground = 0 if s.for_photos else -1  # the usual pixel: grey in photos, black in digits
        self.blocks = nn.ModuleList()
        for c_in, c_out in pairwise([layout.channels + layout.n_band, *widths]):
            self.blocks.append(GatedBlock(c_in, c_out, n_c, s))
        self.side = 3 if s.for_photos else 1  # of the last kernel
        self.last = nn.Conv2d(widths[-1], layout.channels, self.side, padding=self.side // 2)
        self.last.weight.detach().mul_(0.1)  # ours: a frozen network's gradient is erratic on noise

    def forward(self, y: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        # γ's -1 lies at the usual x2, which tells nothing that x1 does not.
        c = torch.cat([one_hot(x.x1, self.layout.n1), gamma.relu()], dim=1)  # (B, n1 + n2)
        # Appendix D's mask says where a zigzag is to go. Other sets have no such planes.
        h = torch.cat([y - self.ground, *self.layout.band(x)], dim=1)
        for block in self.blocks:
            h = block(h, c)  # (B, width, H, W)
        return self.last(h) / self.side  # ours: or a step of Adam would move a wide one too far


class ResidualGenerator(Head):
    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        """Eq. 6. It reads the backbone's finished image, and ends in the backbone's activation."""
        return super().forward(y_mjr, gamma, x).tanh()


class ProReGen(nn.Module):
    """The backbone with a head on each of its networks."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, partial(x1_of, layout), layout.n1)
        self.res = self.heads(layout, s)

    def heads(self, layout: Layout, s: Settings) -> GAN:
        widths = [s.width_res, s.width_res // 2]
        return GAN(ResidualGenerator(layout, s, widths), Head(layout, s, widths[::-1]))

    def gamma(self, x: Labels) -> Tensor:
        return residual(self.m, x)

    def sample(self, x: Labels) -> Tensor:
        y_mjr, gamma = self.mjr.sample(x), residual(self.m, x)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return torch.where(is_minority, self.res.G_ema(y_mjr, gamma, x).clamp(-1, 1), y_mjr)


# ------------------------------------------------------------------------------------------------
# Losses


def discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """Eq. 5 on logits: -log D(y) - log(1 - D(ŷ))."""
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def generator_loss(fake: Tensor) -> Tensor:
    """Departure: -log D(ŷ), the usual stand-in for Eq. 5's log(1 - D(ŷ)), which saturates."""
    return F.softplus(-fake).mean()


def r1_penalty(real: Tensor, y: Tensor) -> Tensor:
    """Departure: R1 (Mescheder et al., 2018) penalises D's gradient at real images."""
    (gradient,) = torch.autograd.grad(real.sum(), y, create_graph=True)
    return gradient.square().sum() / (2 * len(y))


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # it draws a random batch of the given size
Losses = dict[str, Tensor]  # for the log

R1_WEIGHT = 1.0
R1_EVERY = 4  # lazy R1 (Karras et al., 2020): once in so many steps, at that many times the weight


def adam(net: nn.Module, momentum: float = 0.0) -> Adam:
    return Adam(net.parameters(), betas=(momentum, 0.99), fused=True)


def descend(optimiser: Adam, loss: Tensor, lr: float) -> None:
    optimiser.param_groups[0]["lr"] = lr
    optimiser.zero_grad()
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)  # the other network's weights need no gradient
    optimiser.step()


def falling(i: int, steps: int) -> float:
    """Ours: a factor for the rates, which falls to zero over the second half of a stage."""
    return min(1.0, 2 * (1 - i / steps))


def backbone_step(mjr: Backbone, opt_g: Adam, opt_d: Adam, x: Split, decay: float) -> Losses:
    """One step of D, and then one of G."""
    y, c = data.to_float(x.images), mjr.c(x)
    y_hat = mjr.G(mjr.z(x), c)
    loss_d = discriminator_loss(mjr.D(y, c), mjr.D(y_hat.detach(), c))
    descend(opt_d, loss_d, mjr.s.lr_d * decay)
    loss_g = generator_loss(mjr.D(y_hat, c))
    descend(opt_g, loss_g, mjr.s.lr_g * decay)
    mjr.update_average(mjr.s.ema)
    return {"loss_g": loss_g, "loss_d": loss_d}


def train_backbone(mjr: Backbone, draw: Draw, steps: int, s: Settings, run: metrics.Run) -> None:
    """Stage I: an ordinary conditional GAN. The baselines call this too."""
    opt_g, opt_d = adam(mjr.G), adam(mjr.D)
    step = run.compiled(partial(backbone_step, mjr, opt_g, opt_d))  # a CUDA graph on a GPU
    for i in run.steps("I", steps, opt_g, opt_d):  # like range, but it seeds, saves and resumes
        run.log(step(draw(s.batch1), falling(i, steps)))


def heads_step(
    model: ProReGen,
    G_mjr: nn.Module,
    opt_g: Adam,
    opt_d: Adam,
    x: Split,
    decay: float,
    ema: float,
    with_r1: bool = False,
) -> Losses:
    """One step of D_res, and then one of G_res."""
    mjr, G_res, D_res = model.mjr, model.res.G, model.res.D
    gamma, x1 = model.gamma(x), mjr.c(x)  # Eq. 2

    def D(y: Tensor) -> Tensor:  # Eq. 5: the frozen discriminator gives the only verdict
        return mjr.D(D_res(y, gamma, x), x1)

    y = data.to_float(x.images).requires_grad_(with_r1)
    y_hat = G_res(G_mjr(mjr.z(x), x1), gamma, x)  # Eq. 6
    real = D(y)
    loss_d = discriminator_loss(real, D(y_hat.detach()))
    penalty = R1_EVERY * R1_WEIGHT * r1_penalty(real, y) if with_r1 else 0
    descend(opt_d, loss_d + penalty, model.s.lr_d_res * decay)
    loss_g = generator_loss(D(y_hat))
    descend(opt_g, loss_g, model.s.lr_res * decay)
    model.res.update_average(ema)
    return {"loss_g": loss_g, "loss_d": loss_d}


def train_heads(model: ProReGen, minority: Split, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same game, on the minority, between the heads around the frozen backbone."""
    opt_g, opt_d = adam(model.res.G, momentum=0.5), adam(model.res.D, momentum=0.5)
    step = run.compiled(partial(heads_step, model, model.mjr.G_ema, opt_g, opt_d))
    for i in run.steps("II", s.steps2, opt_g, opt_d):
        ema = i / (i + 3)  # ours: G_res oscillates, so it is averaged over the whole stage
        # Departure: without R1, D_res would learn a very small minority by heart.
        with_r1 = len(minority) < s.few_images and i % R1_EVERY == 0
        run.log(step(minority.draw(s.batch2), falling(i, s.steps2), ema, with_r1))


def train(model: ProReGen, images: Split, s: Settings, run: metrics.Run | None = None) -> None:
    """Section 4.1: the whole method."""
    run = run or metrics.Run(model, s)  # a command gives one that also saves and resumes
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = images[~is_majority].to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)  # eval freezes batch norm's statistics too
    train_heads(model, minority, s, run)


SCRIPT = metrics.Script(preset, ProReGen, train)  # the flags, the run's folder and the scores

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
