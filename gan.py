"""ProReGen-GAN (section 4.3): a conditional GAN that can draw the pairs it has hardly seen.

Stage I learns the backbone, a GAN conditioned on x1, from the majority. Stage II freezes it and
learns two small heads, conditioned on γ = x2 - m(x1), from the minority.

    python gan.py --dataset cmnist --corr 0.99      # train, score and draw; repeat it to resume
    python gan.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

import data
import metrics
from data import Labels, Layout, Split
from metrics import II, Count, Sampling, Share, Weight

# ------------------------------------------------------------------------------------------------
# Settings


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """Each is a flag too. Those marked II are for stage II alone."""

    model: str = "gan"
    latent: int = 32  # length of z
    styles: Count = 0  # z also picks one of so many styles, which each x1 has for itself
    width_g: int = 32  # channels of the layer next to the image; they double with each step away
    width_d: int = 32
    two_colours: bool = True  # G draws a figure on a plain ground, as a mask between two colours
    steps1: Count = 5000
    batch1: int = 32
    lr_g: float = 2e-3
    lr_d: float = 1e-3
    ema: Share = 0.99  # samples come from this moving average of a generator's weights
    steps2: II[Count] = 1000
    batch2: II[int] = 16
    per_pair: II[Count] = 500  # a departure: a larger rare pair would crowd the others out
    lr_res: II[float] = 3e-3
    lr_d_res: II[float] = 3e-3
    relativistic: II[bool] = True  # a departure: D_res compares ŷ with a y of the same labels
    r1: II[Weight] = 2.0  # a departure: the cost of D_res's slope
    spread: Sampling[float] = 0.9  # a departure: the prior's outskirts are learnt last
    m_error: II[Share] = 0.0  # Table 12's ablation: this share of γ is wrong in training
    head_blocks: II[Literal[1, 2]] = 2  # Table 14's: with 1, the heads see only patches
    additive: II[bool] = True  # appendix F's: G_res adds to the backbone's image
    frozen_discriminator: II[bool] = True  # our ablation: without it, D_res never asks D_mjr


DEMO = Settings(preset="demo", width_g=16, width_d=16, steps1=1800, batch2=8, spread=0.7)
PAPER = Settings(preset="paper", latent=144, width_g=128, width_d=64, lr_g=1e-3, lr_d=5e-4)
PRESETS = {
    "demo": replace(DEMO, samples=2000),
    "small": Settings(),
    "paper": replace(PAPER, steps1=6000, batch2=32, samples=25_000, features="inception"),
}


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for Colored-MNIST. Where x2 is more than a colour, G_res has to go slower."""
    if dataset == "cmnist":
        return PRESETS[name]
    s = replace(PRESETS[name], two_colours=False, lr_res=1.5e-3)
    if dataset == "mnistcorr":
        return replace(s, styles=32, spread=0.7)
    return replace(s, r1=0.4, steps1=30_000 if name == "paper" else s.steps1)  # photos


# ------------------------------------------------------------------------------------------------
# m(x1) and γ (Eq. 2)

Condition = Callable[[Labels], Tensor]  # labels to the vector (B, n_c) that a network is given


def one_hot(x: Tensor, n: int) -> Tensor:
    return F.one_hot(x, n).float()  # (B, n)


def fit_m(majority: Labels, layout: Layout) -> Tensor:
    """m(x1) = E[x2 | x1] over the majority. With x2 one-hot, that is a table of shares."""
    counts = layout.counts(majority)  # (n1, n2)
    return counts / counts.sum(1, keepdim=True)


def residual(m: Tensor, x: Labels) -> Tensor:
    """γ = x2 - m(x1): zero on the majority; elsewhere +1 at the x2 asked for, -1 at the usual."""
    return one_hot(x.x2, m.shape[1]) - m[x.x1]  # (B, n2)


# ------------------------------------------------------------------------------------------------
# Stage I networks: "DCGAN-like" in appendix D, and ours in their details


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
        # Ours: colours that are chosen once for a whole image cannot mottle its strokes.
        colours = self.colours(torch.cat([4 * c, h.mean((2, 3))], dim=1)).tanh()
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
        # A projection discriminator: one score for any image, plus the one that c selects.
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
        z, styles = spread * torch.randn(len(x), self.s.latent, device=x.x1.device), self.s.styles
        if not styles:
            return z
        # Ours: a smooth z has to fade a thin mark out in order to move it, but a choice can jump.
        style = styles * x.x1 + torch.randint_like(x.x1, styles)
        return torch.cat([z, 4 * one_hot(style, styles * self.layout.n1)], dim=1)

    def sample(self, x: Labels) -> Tensor:
        return self.G_ema(self.z(x, self.s.spread), self.c(x))


# ------------------------------------------------------------------------------------------------
# Stage II networks. Departure: in Tables 7 to 10, γ is a few more channels of the input. Here it
# scales the channels, so that all pairs share what each x2 teaches.


def within_range(y: Tensor) -> Tensor:
    """Ours: a clamp that lets a fifth of the excess through, so that a pixel can come back."""
    return torch.lerp(y.clamp(-1, 1), y, 0.2)


def gain(c: Tensor, W: Tensor) -> Tensor:
    return 1 + 4 * (c @ W)[:, :, None, None]  # (B, width, 1, 1). The 4 makes W learn faster.


class Trunk(nn.Module):
    """What a head sees in an image. With no biases, and black as zero, black stays black."""

    def __init__(self, layout: Layout, s: Settings, width: int) -> None:
        super().__init__()
        self.sees_far, side = s.head_blocks == 2, layout.size // 4
        self.near = nn.Conv2d(layout.channels, width, 3, 1, 1, bias=False, padding_mode="replicate")
        self.down = nn.Conv2d(width, width, 4, 4, bias=False)
        self.position = nn.Parameter(torch.zeros(width, side, side))
        self.far = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.mix = nn.Conv2d(width, width, 1, bias=False)

    def patches(self, y: Tensor, scale: Tensor | int = 1) -> Tensor:
        return F.leaky_relu(self.near(y + 1) * scale, 0.2)  # (B, width, H, W)

    def forward(self, h: Tensor) -> Tensor:
        if self.sees_far:  # a patch alone cannot tell hair from a dark wall
            around = self.far(F.leaky_relu(self.down(h) + 4 * self.position, 0.2))
            h = h + F.interpolate(around, scale_factor=4, mode="bilinear")
        return F.leaky_relu(self.mix(h), 0.2)


class ResidualGenerator(nn.Module):
    """G_res: it takes the usual x2 out of an image, and puts the new one in. It starts idle."""

    def __init__(self, layout: Layout, s: Settings, width: int = 24) -> None:
        super().__init__()
        self.layout, self.additive, self.trunk = layout, s.additive, Trunk(layout, s, width)
        self.A, self.B = (nn.Parameter(torch.zeros(layout.n2, width)) for _ in range(2))
        self.U = nn.Parameter(torch.zeros(layout.n2, layout.channels))
        self.grain = nn.Parameter(torch.zeros(layout.n2, 2))
        self.ink = nn.Parameter(torch.zeros(layout.lanes, layout.channels, layout.size))
        self.last = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.last.weight)

    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        old, new = (-gamma).relu(), gamma.relu()  # the usual x2, and the one asked for
        h = self.trunk(self.trunk.patches(y_mjr, gain(old, self.A))) * gain(new, self.B)
        kept = (y_mjr + 1) * gain(old, self.U) if self.additive else 0
        mark = torch.einsum("bphw,pcw->bchw", self.layout.line(x), 4 * self.ink)  # a zigzag, if any
        # Departure: no function of y_mjr makes fresh noise, so each x2 learns how much it has.
        even, specks = (new @ self.grain).T[:, :, None, None, None]  # each (B, 1, 1, 1)
        n = torch.randn_like(y_mjr)
        noise = even * n + specks * n**3 / 2  # the cube is small at most pixels, and large at a few
        return within_range(kept + self.last(h) + mark + noise - 1)


class Verdict(nn.Linear):
    """A logit from a map's mean, by projection on the x2 that is asked for."""

    def judge(self, h: Tensor, gamma: Tensor) -> Tensor:
        scores = self(10 * h.mean((2, 3)))  # (B, 1 + n2). A mean varies little.
        return scores[:, 0] + (scores[:, 1:] * gamma.relu()).sum(1)


class ResidualDiscriminator(nn.Module):
    """D_res. As in Eq. 5, it turns a minority image into one that the frozen D_mjr can judge."""

    def __init__(self, layout: Layout, s: Settings, width: int = 32) -> None:
        super().__init__()
        self.trunk, self.scale = Trunk(layout, s, width), nn.Linear(layout.n2, width, bias=False)
        self.last = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.last.weight)
        self.trust = nn.Parameter(torch.zeros(()))
        self.of_shapes, self.of_patches = (Verdict(width, 1 + layout.n2) for _ in range(2))
        self.shades = nn.Conv2d(width, width, 1)  # its bias tells a dim stroke from a thin one

    def forward(self, y: Tensor, gamma: Tensor, x: Labels, D_mjr: Callable) -> Tensor:
        h = self.trunk(patches := self.trunk.patches(y))
        y_mjr = within_range(y + self.last(h * self.scale(gamma)[:, :, None, None]))
        # Departure: D_mjr's scores run wild on images unlike its own. So their weight is learnt,
        # from zero, and D_res adds a verdict of its own.
        whole = 0.3 * self.trust * D_mjr(y_mjr) + self.of_shapes.judge(h, gamma)
        # That one can learn fifty images by heart. A second, on patches alone, cannot.
        local = self.of_patches.judge(F.leaky_relu(self.shades(patches), 0.2), gamma)
        return torch.stack([whole, local], dim=1)  # (B, 2) logits of "real"


class ProReGen(nn.Module):
    """The backbone with a head on each of its networks."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, lambda x: one_hot(x.x1, layout.n1), layout.n1)
        self.res = GAN(ResidualGenerator(layout, s), ResidualDiscriminator(layout, s))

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


def slope_penalty(real: Tensor, y: Tensor) -> Tensor:
    """Departure (R1, by Mescheder et al., 2018): a smooth D does not swing G's colours about."""
    (slope,) = torch.autograd.grad(real.sum(), y, create_graph=True)
    return slope.square().sum() / (2 * len(y))


def misread(x: Labels, share: float, n1: int) -> Labels:
    """Table 12's error in m: a share of the batch has its x1 moved to another value."""
    is_wrong = torch.arange(len(x), device=x.x1.device) < round(share * len(x))
    return replace(x, x1=(x.x1 + is_wrong * torch.randint_like(x.x1, 1, n1)) % n1)


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # a batch of so many images
Losses = dict[str, Tensor]  # for the log


def adam(net: nn.Module) -> Adam:
    return Adam(net.parameters(), betas=(0.0, 0.99), fused=True)


def descend(optimiser: Adam, loss: Tensor, lr: float) -> None:
    optimiser.param_groups[0]["lr"] = lr
    optimiser.zero_grad()
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)  # spares the other network's weight gradients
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
    step = run.compiled(partial(backbone_step, mjr, opt_g, opt_d))  # one graph on a GPU
    for i in run.steps("I", steps, opt_g, opt_d):  # as range, but it seeds, saves and resumes
        run.log(step(draw(s.batch1), falling(i, steps)))


def train_heads(model: ProReGen, draw: Draw, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same game, on the minority, between the heads around the frozen backbone."""
    mjr, res = model.mjr, model.res
    opt_g, opt_d = adam(res.G), adam(res.D)

    @run.compiled
    def step(x: Split, decay: float, with_r1: bool) -> Losses:
        gamma = residual(model.m, misread(x, s.m_error, model.layout.n1))

        def D_mjr(y_mjr: Tensor) -> Tensor | int:
            return mjr.D(y_mjr, mjr.c(x)) if s.frozen_discriminator else 0

        def D(y: Tensor) -> Tensor:  # Eq. 5
            return res.D(y, gamma, x, D_mjr)

        y = data.to_float(x.images).requires_grad_(with_r1)
        y_hat = res.G(mjr.sample(x), gamma, x)  # Eq. 6. Departure: after G_mjr's last activation
        real, fake = D(y), D(y_hat.detach())
        # Departure (Jolicoeur-Martineau, 2018): each logit is taken relative to its partner's, so
        # that D_mjr's offset for x1 cancels.
        w = int(s.relativistic)
        loss_d = discriminator_loss(real - w * fake, fake - w * real)
        penalty = 4 * s.r1 * slope_penalty(real, y) if with_r1 else 0  # one step pays for four
        descend(opt_d, loss_d + penalty, s.lr_d_res * decay)
        loss_g = generator_loss(D(y_hat) - w * real.detach())
        descend(opt_g, loss_g, s.lr_res * decay)
        res.update_average(s.ema)
        return {"loss_g": loss_g, "loss_d": loss_d}

    for i in run.steps("II", s.steps2, opt_g, opt_d):
        run.log(step(draw(s.batch2), falling(i, s.steps2), s.r1 > 0 and i % 4 == 0))


def train(model: ProReGen, images: Split, s: Settings, run: metrics.Run) -> None:
    """Section 4.1: the whole method."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = model.layout.evened(images[~is_majority], s.per_pair).to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)  # eval, or batch norm's statistics would move
    # Ours: with under 200 images, G_res would outrun D_res and fit their shapes.
    lr_res = s.lr_res * min(1, len(minority) / 200) ** 0.5
    train_heads(model, minority.draw, replace(s, lr_res=lr_res), run)


SCRIPT = metrics.Script(preset, ProReGen, train)  # the flags, the run's folder and the scores

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
