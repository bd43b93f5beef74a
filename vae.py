"""ProReGen-VAE (section 4.2): a conditional VAE that can draw the pairs it has hardly seen.

Stage I learns the backbone, a VAE conditioned on x1, from the majority. Stage II freezes it and
learns two small heads, conditioned on γ = x2 - m(x1), from the minority.

    python vae.py --dataset cmnist --corr 0.99      # train, score and draw; repeat it to resume
    python vae.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

import data
import metrics
from data import Labels, Layout, Split

# ------------------------------------------------------------------------------------------------
# Settings


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """All that decides a run's result. These are the plain choices, and PRESETS has ours."""

    model: str = "vae"
    latent: int = 16  # length of z
    width: int = 32  # channels of the layer next to the image; they double with each step away
    hidden: int = 256  # of the encoder's fully connected layer
    beta: float = 1.0  # the weight of the KL term in Eq. 3
    head: Literal[7, 8, 10] = 7  # the table in appendix D that the heads follow
    steps1: int = 6000
    steps2: int = 1500
    batch1: int = 64
    batch2: int = 16
    lr: float = 2e-3
    lr_res: float = 2e-3  # both heads
    samples: int = 10_000
    features: str = "oracle"
    save_every: int = 100  # steps
    additive: bool = False  # the head's output is added to the backbone's image
    # Our recipe, which the presets turn on:
    spread: float = 1.0  # a departure: samples draw z this much nearer to the prior's centre
    two_colours: bool = False  # G draws a figure on a plain ground, as a mask between two colours
    padding: Literal["zeros", "replicate"] = "zeros"  # in G_res: zeros leave lines on the edges
    log_error: bool = False  # a departure: Eq. 3 has the logarithm of each image's error


SMALL = Settings(
    log_error=True,
    beta=0.0375,  # against a logarithm: as 0.3 would be, against a usual error of 8
    spread=0.8,
    steps1=4000,
    steps2=3000,
    batch2=8,
    lr_res=3e-3,
    additive=True,
    two_colours=True,
    padding="replicate",
)
PRESETS = {
    "demo": replace(SMALL, preset="demo", width=16, steps1=1500, steps2=1000, samples=2000),
    "small": SMALL,
    "paper": replace(  # Table 11's sizes, Table 13's batch and section 5's evaluation
        SMALL,
        preset="paper",
        width=128,
        hidden=600,
        steps1=3000,
        steps2=1000,
        batch1=32,
        batch2=32,
        lr=5e-4,
        samples=25_000,
        features="inception",
        save_every=500,
    ),
}
RECIPE = ("additive", "log_error", "beta", "spread", "two_colours", "padding")
# Stage I does not depend on these, so they are free to differ in a run that borrows it.
AFTER_STAGE1 = (*metrics.AFTER_ANY_STAGE1, "head", "additive", "padding", "spread")


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for Colored-MNIST. Other sets get the plain choices, and appendix D's heads."""
    if dataset == "cmnist":
        return PRESETS[name]
    head: Any = {"mnistcorr": 8, "ccifar": 10, "celeba": 10}.get(dataset, 7)
    s = replace(PRESETS[name], **{key: getattr(Settings, key) for key in RECIPE})
    if name == "small":  # the larger heads cost a CPU several times as much
        s = Settings(steps2=1500 if head == 7 else 750)
    elif name == "paper":  # the plain choices take longer
        s = replace(s, steps1=15_000, steps2=3000)
    return replace(s, head=head, additive=dataset == "mnistcorr")  # as the paper has it on digits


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
        # A hidden layer mixes z with c, so that z can mean one style in every class.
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
        # Ours: colours that are chosen once for a whole image cannot mottle its strokes.
        colours = self.colours(torch.cat([4 * c, h.mean((2, 3))], dim=1)).tanh()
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


class VAE(nn.Module):
    """Two networks that train together: E on the way to z, and G on the way back."""

    def __init__(self, G: nn.Module, E: nn.Module, lr: float) -> None:
        super().__init__()
        self.G, self.E, self.lr = G, E, lr


class Backbone(VAE):
    """An ordinary conditional VAE. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        super().__init__(Decoder(layout, s, n_c), Encoder(layout, s, n_c), s.lr)
        self.c, self.latent, self.spread = c, s.latent, s.spread

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        return self.G(z, self.c(x))

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        return self.E(y, self.c(x))

    def sample(self, x: Labels) -> Tensor:
        """From the prior: no image is encoded to make a sample."""
        z = torch.randn(len(x), self.latent, device=x.x1.device)
        return self.decode(self.spread * z, x)


# ------------------------------------------------------------------------------------------------
# Stage II networks


def head_block(
    conv: Callable[..., nn.Module], c_in: int, c_out: int, table: int, is_first: bool
) -> nn.Sequential:
    block = nn.Sequential(conv(c_in, c_out))
    if table != 8:
        block.extend([nn.GroupNorm(8, c_out), nn.ReLU()])
    if table == 8 and not is_first:
        block.extend([nn.ReLU(), conv(c_out, c_out)])
    if table == 10:
        block.extend([conv(c_out, c_out), nn.GroupNorm(8, c_out)])
    return block


class Head(nn.Module):
    """Tables 7, 8 and 10: an image and γ in, an image of the same size out."""

    def __init__(
        self, layout: Layout, table: int, widths: tuple[int, ...], padding: Any = "zeros"
    ) -> None:
        super().__init__()
        self.layout, self.table = layout, table
        self.blocks, self.skips = nn.ModuleList(), nn.ModuleList()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1, padding_mode=padding)
        for i, (c_in, c_out) in enumerate(pairwise([layout.channels, *widths])):
            if table == 10:  # residual blocks, each of which is given γ and x1
                self.blocks.append(
                    head_block(conv, c_in + layout.n2 + layout.n1, c_out, table, i == 0)
                )
                self.skips.append(nn.Conv2d(c_in, c_out, 1))
            else:  # a chain, whose first block is given γ
                n_c = layout.n2 if i == 0 else 0
                self.blocks.append(head_block(conv, c_in + n_c, c_out, table, i == 0))
        self.last = conv(widths[-1], layout.channels)

    def forward(self, h: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        reach = self.layout.reach(x)  # (B, 1, H, W): it spreads a vector over the image
        if self.table == 10:
            c = torch.cat([gamma, one_hot(x.x1, self.layout.n1)], dim=1)
            for block, skip in zip(self.blocks, self.skips, strict=True):
                h = block(torch.cat([h, c[:, :, None, None] * reach], dim=1)) + skip(h)
        else:
            h = torch.cat([h, gamma[:, :, None, None] * reach], dim=1)
            for block in self.blocks:
                h = block(h)
        # Ours: tanh keeps what E_res hands on within the range that the frozen E_mjr knows.
        return self.last(h).tanh()


class ProReGen(nn.Module):
    """The backbone with a head on each of its networks. It is used as the backbone is."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, lambda x: one_hot(x.x1, layout.n1), layout.n1)
        widths = (64, 64, 64) if s.head == 8 else (64, 32)
        G_res = Head(layout, s.head, widths, s.padding)
        E_res = Head(layout, s.head, widths[::-1])
        self.res = VAE(G_res, E_res, s.lr_res)

    def convert(self, y_mjr: Tensor, x: Labels) -> Tensor:
        """Eq. 4. Departure: G_res takes the backbone's finished image, not its last logits."""
        out = self.res.G(y_mjr, residual(self.m, x), x)
        return y_mjr + 2 * out if self.s.additive else out  # ±2 can turn black into white

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        return self.convert(self.mjr.decode(z, x), x)

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 4: E_res turns a minority image into one that the frozen E_mjr can encode."""
        return self.mjr.encode(self.res.E(y, residual(self.m, x), x), x)

    def sample(self, x: Labels) -> Tensor:
        y_mjr, gamma = self.mjr.sample(x), residual(self.m, x)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return torch.where(is_minority, self.convert(y_mjr, x).clamp(-1, 1), y_mjr)


# ------------------------------------------------------------------------------------------------
# Losses: the same in both stages, which differ only in their wiring


def kl_divergence(mu: Tensor, log_var: Tensor) -> Tensor:
    """From N(μ, σ²) to the prior N(0, I), for each row."""
    return (mu.square() + log_var.exp() - 1 - log_var).sum(1) / 2


def elbo_terms(
    model: Backbone | ProReGen, batch: Split, log_error: bool = False
) -> tuple[Tensor, Tensor]:
    """Eq. 3's squared error and KL term, each summed over an image and averaged over the batch."""
    y = data.to_float(batch.images)
    mu, log_var = model.encode(y, batch).chunk(2, dim=1)
    z = mu + (log_var / 2).exp() * torch.randn_like(mu)  # so that the gradient reaches μ and σ
    difference = (y - model.decode(z, batch)) / 2  # ours: β is set against pixels in [0, 1]
    error = difference.square().sum((1, 2, 3))  # (B,)
    if log_error:  # or dark digits, whose errors are small, are blurred, and dim in every colour
        error = (error + 0.01).log()  # as if each image had its own σ (Rybkin et al., 2021)
    return error.mean(), kl_divergence(mu, log_var).mean()


# ------------------------------------------------------------------------------------------------
# Training


def adam(net: nn.Module) -> Adam:
    return Adam(net.parameters(), betas=(0.9, 0.99), fused=True)


def schedule(i: int, steps: int) -> float:
    """Ours: a factor for the rate. It warms up, holds, and falls to zero over the second half."""
    warming, falling = (i + 1) / 100, 2 * (1 - i / steps)
    return min(warming, 1.0, falling)


def step(
    model: Backbone | ProReGen, batch: Split, optimiser: Adam, lr: float, s: Settings
) -> dict[str, Tensor]:
    error, kl = elbo_terms(model, batch, s.log_error)
    optimiser.param_groups[0]["lr"] = lr
    optimiser.zero_grad()
    (error + s.beta * kl).backward()  # Eq. 3 is printed as a max, but its terms are both costs
    optimiser.step()
    return {"error": error, "kl": kl}


def train_in_two_stages(model: ProReGen, images: Split, s: Settings, run: metrics.Notebook) -> None:
    """Section 4.1. run.steps counts like range, and also seeds, saves and resumes."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = images[~is_majority].to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    learn = run.compiled(step)  # the same function, but faster with --compile

    # Stage I: an ordinary conditional VAE, on the majority
    optimiser = adam(model.mjr)
    for i in run.steps("I", s.steps1, optimiser):
        batch, lr = majority.draw(s.batch1), s.lr * schedule(i, s.steps1)
        run.log(learn(model.mjr, batch, optimiser, lr, s))

    # Stage II: freeze it, and learn what γ changes from the minority (Eq. 4)
    model.mjr.eval().requires_grad_(False)  # eval, or batch norm's statistics would move
    optimiser = adam(model.res)
    for i in run.steps("II", s.steps2, optimiser):
        batch, lr = minority.draw(s.batch2), s.lr_res * schedule(i, s.steps2)
        run.log(learn(model, batch, optimiser, lr, s))


# ------------------------------------------------------------------------------------------------
# Command line


def flags() -> argparse.ArgumentParser:
    parser = metrics.command_line("Train ProReGen-VAE, or sample from it.")
    parser.add_argument("--variant", choices=("paper",), help="the VAE has no other")
    parser.add_argument("--additive", action=argparse.BooleanOptionalAction, help="the head's form")
    return parser


def main(argv: list[str] | None = None) -> None:
    command = metrics.read_command(flags(), argv, preset, AFTER_STAGE1)
    s = command.settings
    if command.sample:
        return metrics.write_samples(command, ProReGen(command.layout, s))
    dataset = command.load_dataset()
    torch.manual_seed(s.seed)
    model = ProReGen(dataset.layout, s)
    with metrics.Run(command, dataset, model) as run:
        train_in_two_stages(model, dataset.train, s, run)
        run.score()


# Names that earlier releases had here still work.
from beyond.released import forward  # noqa: E402

forward("vae", globals())

if __name__ == "__main__":
    metrics.exit_on_error(main)
