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
from metrics import II, Count, Sampling, Share, Weight

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

# ------------------------------------------------------------------------------------------------
# Settings

# Adam moves every weight at about the same pace. So a weight that is multiplied by this factor,
# or whose input is, takes effect that many times sooner.
BOOST = 4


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
    ema: Share = 0.99  # samples come from this moving average of a generator's weights
    steps2: II[Count] = 1000
    batch2: II[int] = 16
    per_pair: II[Count] = 500  # a departure: the most images of one rare pair, to balance them
    lr_res: II[float] = 3e-3
    lr_d_res: II[float] = 3e-3
    relativistic: II[bool] = True  # a departure: D_res compares ŷ with a y of the same labels
    r1: II[Weight] = 2.0  # a departure: the weight of the R1 penalty on D_res
    spread: Sampling[float] = 0.9  # a departure: truncation. It scales z, as rare z draw badly
    m_error: II[Share] = 0.0  # Table 12's ablation: this share of γ is wrong in training
    head_blocks: II[Literal[1, 2]] = 2  # Table 14's ablation: with 1, the heads see only patches
    additive: II[bool] = True  # appendix F's ablation: G_res adds to the backbone's image
    frozen_discriminator: II[bool] = True  # our ablation: without it, D_res never asks D_mjr


DEMO = Settings(preset="demo", width_g=16, width_d=16, steps1=1800, batch2=8, spread=0.7)
PAPER = Settings(preset="paper", latent=144, width_g=128, width_d=64, lr_g=1e-3, lr_d=5e-4)
PRESETS = {
    "demo": replace(DEMO, samples=2000),
    "small": Settings(),
    "paper": replace(PAPER, steps1=6000, batch2=32, samples=25_000, features="inception"),
}


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for Colored-MNIST. Where x2 is more than a colour, G_res needs a lower rate."""
    if dataset == "cmnist":
        return PRESETS[name]
    s = replace(PRESETS[name], two_colours=False, lr_res=1.5e-3)
    if dataset == "mnistcorr":
        return replace(s, styles=32, spread=0.7)
    return replace(s, r1=0.4, steps1=30_000 if name == "paper" else s.steps1)  # photos


# ------------------------------------------------------------------------------------------------
# m(x1) and γ (Eq. 2)

Condition = Callable[[Labels], Tensor]  # it turns labels into a network's input c, (B, n_c)


def one_hot(x: Tensor, n: int) -> Tensor:
    return F.one_hot(x, n).float()  # (B, n)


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
# Stage II networks. Departure: in Tables 7 to 10, γ is a few more channels of the input. Here it
# scales the channels, so that all pairs share what each x2 teaches.


def within_range(y: Tensor) -> Tensor:
    """Ours: a leaky clamp to [-1, 1]. A hard one would leave a pixel outside with no gradient."""
    return torch.lerp(y.clamp(-1, 1), y, 0.2)  # the slope outside, as in a leaky ReLU


def film(x2: Tensor, W: Tensor) -> Tensor:
    """FiLM with no shift (Perez et al., 2018): a one-hot x2 picks a gain for each channel."""
    return 1 + BOOST * (x2 @ W)[:, :, None, None]  # (B, channels, 1, 1), and 1 at first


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
        """Departure: a function of y_mjr cannot make fresh noise, so each x2 learns its amount."""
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

    Departure: Eq. 5 has D_mjr alone. But its scores are erratic on images unlike the majority, so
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


def r1_penalty(real: Tensor, y: Tensor) -> Tensor:
    """Departure: R1 (Mescheder et al., 2018) penalises D's gradient at real images."""
    (gradient,) = torch.autograd.grad(real.sum(), y, create_graph=True)
    return gradient.square().sum() / (2 * len(y))


def misread(x: Labels, share: float, n1: int) -> Labels:
    """Table 12's error in m: a share of the batch has its x1 moved to another value."""
    is_wrong = torch.arange(len(x), device=x.x1.device) < round(share * len(x))
    return replace(x, x1=(x.x1 + is_wrong * torch.randint_like(x.x1, 1, n1)) % n1)


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # it draws a random batch of the given size
Losses = dict[str, Tensor]  # for the log

R1_EVERY = 4  # lazy R1 (Karras et al., 2020): once in so many steps, at that many times the weight
FEW_IMAGES = 200  # with a smaller minority, G_res's rate is lowered


def adam(net: nn.Module) -> Adam:
    return Adam(net.parameters(), betas=(0.0, 0.99), fused=True)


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
        y_hat = res.G(mjr.sample(x), gamma, x)  # Eq. 6. Departure: on G_mjr's finished image
        real, fake = D(y), D(y_hat.detach())
        # Departure: a relativistic loss (Jolicoeur-Martineau, 2018). A real and a fake image have
        # the same labels, so in the difference of their logits, D_mjr's offset for x1 cancels.
        w = int(s.relativistic)
        loss_d = discriminator_loss(real - w * fake, fake - w * real)
        penalty = R1_EVERY * s.r1 * r1_penalty(real, y) if with_r1 else 0
        descend(opt_d, loss_d + penalty, s.lr_d_res * decay)
        loss_g = generator_loss(D(y_hat) - w * real.detach())
        descend(opt_g, loss_g, s.lr_res * decay)
        res.update_average(s.ema)
        return {"loss_g": loss_g, "loss_d": loss_d}

    for i in run.steps("II", s.steps2, opt_g, opt_d):
        with_r1 = s.r1 > 0 and i % R1_EVERY == 0
        run.log(step(draw(s.batch2), falling(i, s.steps2), with_r1))


def train(model: ProReGen, images: Split, s: Settings, run: metrics.Run) -> None:
    """Section 4.1: the whole method."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = model.layout.evened(images[~is_majority], s.per_pair).to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)  # eval freezes batch norm's statistics too
    # Ours: at its full rate, G_res would overfit the shapes of a very small minority.
    lr_res = s.lr_res * min(1, len(minority) / FEW_IMAGES) ** 0.5
    train_heads(model, minority.draw, replace(s, lr_res=lr_res), run)


SCRIPT = metrics.Script(preset, ProReGen, train)  # the flags, the run's folder and the scores

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
