"""ProReGen-VAE (section 4.2): a conditional VAE that can draw the pairs it has hardly seen.

Stage I learns the backbone, a VAE conditioned on x1, from the majority. Stage II freezes it and
learns two small heads, conditioned on γ = x2 - m(x1), from the minority.

    python vae.py --dataset cmnist --corr 0.99      # train, score and draw; repeat it to resume
    python vae.py --sample RUN --x1 7 --x2 blue --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import data
import metrics
from data import Labels, Layout, Split
from metrics import II, Count, Sampling, Weight

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

# ------------------------------------------------------------------------------------------------
# Settings


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """Each setting is also a flag. Those marked II affect stage II alone."""

    model: str = "vae"
    latent: int = 16  # length of z
    width: int = 32  # channels of the layer next to the image; they double with each step away
    hidden: int = 256  # the width of the encoder's fully connected layer
    two_colours: bool = True  # G draws a figure on a plain ground, as a mask between two colours
    beta: Weight = 0.02  # the weight of the KL term in Eq. 3
    steps1: Count = 6000
    batch1: int = 32
    lr: float = 2e-3
    steps2: II[Count] = 1500
    batch2: II[int] = 16
    width_res: II[Literal[16, 32, 64]] = 32  # of G_res's first block; the second has half as many
    groups: II[Literal[1, 8]] = 1  # of their norm. In small groups it would erase a digit's colour
    gate_boost: II[float] = 4.0  # their gates learn this many times as fast as their other weights
    for_photos: II[bool] = False  # the heads have skips, and a 3 × 3 last layer
    lr_res: II[float] = 3e-3  # both heads
    spread: Sampling[float] = 0.9  # a departure: truncation. It scales z, as rare z draw badly


PAPER = Settings(preset="paper", width=128, hidden=600, lr=5e-4, batch2=32)  # Tables 11 and 13
PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=1500, steps2=600, samples=2000),
    "small": Settings(),
    "paper": replace(PAPER, steps1=15_000, samples=25_000, features="inception"),
}


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for Colored-MNIST. As in the paper, another set may have other heads."""
    if dataset == "cmnist":
        return PRESETS[name]
    return replace(
        PRESETS[name],
        dataset=dataset,
        two_colours=False,
        groups=8,
        for_photos=dataset != "mnistcorr",
    )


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
# Stage I networks: "a stack of convolutions" in appendix D, and ours in their details

# Adam moves every weight at about the same pace. So a weight that is multiplied by this factor,
# or whose input is, takes effect that many times sooner.
BOOST = 4


def doublings(size: int) -> int:
    """How often the decoder doubles its map: 28 pixels grow from 7, and 32 or 64 from 4."""
    return (size // 4).bit_length() - 1


class Decoder(nn.Module):
    def __init__(self, layout: Layout, s: Settings, n_c: int) -> None:
        super().__init__()
        n = doublings(layout.size)
        widths = [s.width * 2**i for i in reversed(range(n))]
        widths.append(1 if s.two_colours else layout.channels)
        side = layout.size // 2**n
        first = (widths[0], side, side)
        # A hidden layer mixes z with c, so that one z can mean the same style in every class.
        self.layers = nn.Sequential(nn.Linear(s.latent + n_c, 128), nn.ReLU())
        self.layers.extend([nn.Linear(128, math.prod(first)), nn.Unflatten(1, first)])
        for c_in, c_out in pairwise(widths):
            self.layers.extend([nn.BatchNorm2d(c_in), nn.ReLU()])
            self.layers.append(nn.ConvTranspose2d(c_in, c_out, 4, 2, 1))
        self.colours = nn.Linear(n_c + s.width, 2 * layout.channels) if s.two_colours else None

    def forward(self, z: Tensor, c: Tensor) -> Tensor:
        h, last = self.layers[:-1](torch.cat([z, c], dim=1)), self.layers[-1]
        if self.colours is None:
            return last(h).tanh()  # (B, C, H, W)
        # Ours: two colours are chosen for the whole image, so that its strokes are even in colour.
        colours = self.colours(torch.cat([BOOST * c, h.mean((2, 3))], dim=1)).tanh()
        ground, figure = colours[:, :, None, None].chunk(2, dim=1)  # each (B, C, 1, 1)
        return torch.lerp(ground, figure, last(h).sigmoid())


class Encoder(nn.Module):
    def __init__(self, layout: Layout, s: Settings, n_c: int) -> None:
        super().__init__()
        n = doublings(layout.size)
        widths = [layout.channels] + [s.width * 2**i for i in range(n)]
        self.layers = nn.Sequential()
        for c_in, c_out in pairwise(widths):
            self.layers.extend([nn.Conv2d(c_in, c_out, 4, 2, 1), nn.ReLU()])
        self.from_y = nn.Linear(widths[-1] * (layout.size // 2**n) ** 2, s.hidden)
        self.from_c = nn.Linear(n_c, s.hidden, bias=False)
        self.posterior = nn.Sequential(nn.ReLU(), nn.Linear(s.hidden, 2 * s.latent))

    def forward(self, y: Tensor, c: Tensor) -> Tensor:
        h = self.from_y(self.layers(y).flatten(1)) + self.from_c(c)
        return self.posterior(h)  # (B, 2 latent): μ, then log σ²


class Backbone(nn.Module):
    """An ordinary conditional VAE. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        super().__init__()
        self.G, self.E = Decoder(layout, s, n_c), Encoder(layout, s, n_c)
        self.s, self.c = s, c

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        return self.G(z, self.c(x))

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        return self.E(y, self.c(x))

    def sample(self, x: Labels) -> Tensor:
        """From the prior: no image is encoded to make a sample."""
        z = torch.randn(len(x), self.s.latent, device=x.x1.device)
        return self.decode(self.s.spread * z, x)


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
    """An image in, and an image out. It is G_res, and with its widths reversed it is E_res."""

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


def within_range(y: Tensor) -> Tensor:
    """Ours: a leaky clamp to [-1, 1]. A hard one would leave a pixel outside with no gradient."""
    return torch.lerp(y.clamp(-1, 1), y, 0.2)  # the slope outside, as in a leaky ReLU


class ResidualGenerator(Head):
    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        """It reads the backbone's finished image, and adds to it, as in appendix F."""
        return within_range(y_mjr + super().forward(y_mjr, gamma, x))


class ProReGen(nn.Module):
    """The backbone with a head on each of its networks. It has the backbone's three methods."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, partial(x1_of, layout), layout.n1)
        self.res = self.heads(layout, s)

    def heads(self, layout: Layout, s: Settings) -> nn.ModuleDict:
        widths = [s.width_res, s.width_res // 2]
        G_res, E_res = ResidualGenerator(layout, s, widths), Head(layout, s, widths[::-1])
        return nn.ModuleDict({"G": G_res, "E": E_res})

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        """Eq. 4: G_res applies γ to what the frozen G_mjr draws."""
        return self.res["G"](self.mjr.decode(z, x), residual(self.m, x), x)

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 4: E_res undoes γ, which makes an image that the frozen E_mjr can encode."""
        return self.mjr.encode(self.res["E"](y, residual(self.m, x), x), x)

    def sample(self, x: Labels) -> Tensor:
        y_mjr, gamma = self.mjr.sample(x), residual(self.m, x)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return torch.where(is_minority, self.res["G"](y_mjr, gamma, x).clamp(-1, 1), y_mjr)


# ------------------------------------------------------------------------------------------------
# The loss, which both stages use


def kl_divergence(mu: Tensor, log_var: Tensor) -> Tensor:
    """From N(μ, σ²) to the prior N(0, I), for each row."""
    return (mu.square() + log_var.exp() - 1 - log_var).sum(1) / 2


def reconstruct(model: Backbone | ProReGen, x: Split) -> tuple[Tensor, Tensor]:
    """Each image less its reconstruction, (B, C H W), and the mean KL term of its posterior."""
    y = data.to_float(x.images)
    mu, log_var = model.encode(y, x).chunk(2, dim=1)
    z = mu + (log_var / 2).exp() * torch.randn_like(mu)  # the reparameterisation trick
    return (y - model.decode(z, x)).flatten(1), kl_divergence(mu, log_var).mean()


def elbo_terms(model: Backbone | ProReGen, x: Split, s: Settings) -> tuple[Tensor, Tensor]:
    """Eq. 3's reconstruction error and KL term. The paper prints "max", but both are minimised."""
    difference, kl = reconstruct(model, x)
    # Departure: the absolute error keeps a plain figure's strokes sharp. It would erase a thin mark
    # whose position varies, so other images have the root of Eq. 3's squared error.
    error = difference.abs().sum(1) if s.two_colours else difference.norm(dim=1)  # (B,)
    # Departure: in logarithms, dim images count as much as bright ones (Rybkin et al., 2021).
    log_error = (error + 0.02).log()  # the 0.02 keeps it finite for a perfect reconstruction
    return log_error.mean(), kl


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # it draws a random batch of the given size
Terms = Callable[[Split], tuple[Tensor, Tensor]]  # a batch's reconstruction error and KL term
Losses = dict[str, Tensor]  # for the log


def adam(net: nn.Module) -> Adam:
    return Adam(net.parameters(), betas=(0.9, 0.99), fused=True)


def schedule(i: int, steps: int, warm_up: int = 100) -> float:
    """Ours: a factor for the rate. It warms up, holds, and falls to zero over the second half."""
    warming, falling = (i + 1) / warm_up, 2 * (1 - i / steps)
    return min(warming, 1.0, falling)


def descend(optimiser: Adam, loss: Tensor, lr: float) -> None:
    optimiser.param_groups[0]["lr"] = lr
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def elbo_step(terms: Terms, beta: float, optimiser: Adam, x: Split, lr: float) -> Losses:
    """One step on Eq. 3."""
    error, kl = terms(x)
    descend(optimiser, error + beta * kl, lr)
    return {"error": error, "kl": kl}


def train_backbone(mjr: Backbone, draw: Draw, steps: int, s: Settings, run: metrics.Run) -> None:
    """Stage I: an ordinary conditional VAE. The baselines call this too."""
    optimiser, terms = adam(mjr), partial(elbo_terms, mjr, s=s)
    step = run.compiled(partial(elbo_step, terms, s.beta, optimiser))  # a CUDA graph on a GPU
    for i in run.steps("I", steps, optimiser):  # like range, but it seeds, saves and resumes
        run.log(step(draw(s.batch1), s.lr * schedule(i, steps)))


def train_heads(model: ProReGen, terms: Terms, draw: Draw, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same loss, on the minority, through the heads around the frozen backbone."""
    optimiser = adam(model.res)
    step = run.compiled(partial(elbo_step, terms, s.beta, optimiser))
    for i in run.steps("II", s.steps2, optimiser):
        run.log(step(draw(s.batch2), s.lr_res * schedule(i, s.steps2)))


def train(model: ProReGen, images: Split, s: Settings, run: metrics.Run | None = None) -> None:
    """Section 4.1: the whole method."""
    run = run or metrics.Run(model, s)  # a command gives one that also saves and resumes
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = images[~is_majority].to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)  # eval freezes batch norm's statistics too
    train_heads(model, partial(elbo_terms, model, s=s), minority.draw, s, run)


SCRIPT = metrics.Script(preset, ProReGen, train)  # the flags, the run's folder and the scores

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
