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
from itertools import pairwise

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

# Adam moves every weight at about the same pace. So a weight that is multiplied by this factor,
# or whose input is, takes effect that many times sooner.
BOOST = 4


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
    per_pair: II[Count] = 500  # a departure: the most images of one rare pair, to balance them
    lr_res: II[float] = 3e-3  # both heads
    spread: Sampling[float] = 0.9  # a departure: truncation. It scales z, as rare z draw badly
    additive: II[bool] = True  # appendix F's ablation: a head adds to the image that it is given


PAPER = Settings(preset="paper", width=128, hidden=600, lr=5e-4, batch2=32)  # Tables 11 and 13
PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=1500, steps2=600, samples=2000),
    "small": Settings(),
    "paper": replace(PAPER, steps1=15_000, samples=25_000, features="inception"),
}


def preset(name: str, dataset: str) -> Settings:
    return replace(PRESETS[name], two_colours=dataset == "cmnist")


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
# Stage I networks: "a stack of convolutions" in appendix D, and ours in their details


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
# Stage II networks. Departure: in Tables 7 to 10, γ is a few more channels of the input. Here it
# scales the channels, so that all pairs share what each x2 teaches.


def within_range(y: Tensor) -> Tensor:
    """Ours: a leaky clamp to [-1, 1]. A hard one would leave a pixel outside with no gradient."""
    return torch.lerp(y.clamp(-1, 1), y, 0.2)  # the slope outside, as in a leaky ReLU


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


class ProReGen(nn.Module):
    """The backbone with a head on each of its networks. It has the backbone's three methods."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout = layout
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, lambda x: one_hot(x.x1, layout.n1), layout.n1)
        self.res = nn.ModuleDict({"G": Head(layout, s), "E": Head(layout, s)})

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        """Eq. 4. Departure: G_res takes the backbone's finished image, not its last logits."""
        return self.res["G"](self.mjr.decode(z, x), residual(self.m, x), x)

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 4: E_res undoes γ, which makes an image that the frozen E_mjr can encode."""
        return self.mjr.encode(self.res["E"](y, -residual(self.m, x), x), x)

    def sample(self, x: Labels) -> Tensor:
        y_mjr, gamma = self.mjr.sample(x), residual(self.m, x)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return torch.where(is_minority, self.res["G"](y_mjr, gamma, x).clamp(-1, 1), y_mjr)


# ------------------------------------------------------------------------------------------------
# The loss, which both stages use


def kl_divergence(mu: Tensor, log_var: Tensor) -> Tensor:
    """From N(μ, σ²) to the prior N(0, I), for each row."""
    return (mu.square() + log_var.exp() - 1 - log_var).sum(1) / 2


def elbo_terms(model: Backbone | ProReGen, x: Split, s: Settings) -> tuple[Tensor, Tensor]:
    """Eq. 3's reconstruction error and KL term. The paper prints "max", but both are minimised."""
    y = data.to_float(x.images)
    mu, log_var = model.encode(y, x).chunk(2, dim=1)
    z = mu + (log_var / 2).exp() * torch.randn_like(mu)  # the reparameterisation trick
    difference = (y - model.decode(z, x)).flatten(1)  # (B, C H W)
    # Departure: the absolute error keeps a plain figure's strokes sharp. It would erase a thin mark
    # whose position varies, so other images have the root of Eq. 3's squared error.
    error = difference.abs().sum(1) if s.two_colours else difference.norm(dim=1)  # (B,)
    # Departure: in logarithms, dim images count as much as bright ones (Rybkin et al., 2021).
    log_error = (error + 0.02).log()  # the 0.02 keeps it finite for a perfect reconstruction
    return log_error.mean(), kl_divergence(mu, log_var).mean()


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # it draws a random batch of the given size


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


def train_backbone(mjr: Backbone, draw: Draw, steps: int, s: Settings, run: metrics.Run) -> None:
    """Stage I: an ordinary conditional VAE. The baselines call this too."""
    optimiser = adam(mjr)

    @run.compiled  # on a GPU, this runs the step as one CUDA graph
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        error, kl = elbo_terms(mjr, x, s)
        descend(optimiser, error + s.beta * kl, lr)
        return {"error": error, "kl": kl}

    for i in run.steps("I", steps, optimiser):  # like range, but it seeds, saves and resumes
        run.log(step(draw(s.batch1), s.lr * schedule(i, steps)))


def train_heads(model: ProReGen, draw: Draw, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same loss, on the minority, through the heads around the frozen backbone."""
    optimiser = adam(model.res)

    @run.compiled
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        error, kl = elbo_terms(model, x, s)
        descend(optimiser, error + s.beta * kl, lr)
        return {"error": error, "kl": kl}

    for i in run.steps("II", s.steps2, optimiser):
        run.log(step(draw(s.batch2), s.lr_res * schedule(i, s.steps2)))


def train(model: ProReGen, images: Split, s: Settings, run: metrics.Run) -> None:
    """Section 4.1: the whole method."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = model.layout.evened(images[~is_majority], s.per_pair).to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)  # eval freezes batch norm's statistics too
    train_heads(model, minority.draw, s, run)


SCRIPT = metrics.Script(preset, ProReGen, train)  # the flags, the run's folder and the scores

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
