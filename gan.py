"""ProReGen-GAN (section 4.3): a conditional GAN that can draw the pairs it has hardly seen.

Stage I learns the backbone, a GAN conditioned on x1, from the majority. Stage II freezes it and
learns two small heads, conditioned on γ = x2 - m(x1), from the minority.

    python gan.py --dataset cmnist --corr 0.99      # train, score and draw; repeat it to resume
    python gan.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import argparse
import math
from collections.abc import Callable
from copy import deepcopy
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

    model: str = "gan"
    latent: int = 32  # length of z
    width_g: int = 32  # channels of the layer next to the image; they double with each step away
    width_d: int = 32
    head: Literal[7, 9, 10] = 7  # the table in appendix D that the heads follow
    steps1: int = 5000
    steps2: int = 1500
    batch1: int = 64
    batch2: int = 32
    lr_g: float = 1e-3
    lr_d: float = 5e-4
    lr_res: float = 6e-4  # both heads
    ema: float = 0.997  # samples come from this moving average of the generator's weights
    samples: int = 10_000
    features: str = "oracle"
    save_every: int = 100  # steps
    # The paper's ablations, each with a flag:
    single_stage: bool = False
    m_error: float = 0.0
    head_blocks: int = 2
    additive: bool = False
    # For beyond/plus.py:
    variant: str = "paper"
    lr_critic: float = 2e-3
    # Our recipe, which the presets turn on:
    relativistic: bool = False  # a departure: D compares ŷ with a real y of the same labels
    mismatch: bool = False  # a departure: to D_res, a real y under another x2 is a fake too
    keep: float = 0.0  # a departure: what it costs G_res to change the backbone's shapes
    two_colours: bool = False  # G draws a figure on a plain ground, as a mask between two colours
    padding: Literal["zeros", "replicate"] = "zeros"  # in G_res: zeros leave lines on the edges
    spread: float = 1.0  # a departure: samples draw z this much nearer to the prior's centre
    styles: int = 0  # z also picks one of so many styles, which each x1 has for itself
    columns: int = 0  # a departure: so many learned planes tell G_res its place along a line
    relativistic_heads: bool = False  # as `relativistic`, but in stage II alone
    leaky: bool = False  # D_res ends in a leaky clamp, since Table 9's tanh can stick at black
    tint: float = 0.0  # with mismatch: y keeps its x2, and its colours are this far off instead
    ema_res: float = 0.997  # as ema, for G_res
    plain: bool = False  # which reading of single_stage: see beyond/ablations.py


SMALL = Settings(
    batch1=32,  # when time is short, many small batches get further than a few large ones
    batch2=8,
    steps2=1800,
    lr_g=2e-3,
    lr_d=1e-3,
    ema=0.99,
    spread=0.9,
    additive=True,
    relativistic=True,
    mismatch=True,
    tint=0.15,
    keep=20.0,
    two_colours=True,
    padding="replicate",
)
PRESETS = {
    "demo": replace(
        SMALL,
        preset="demo",
        width_g=16,
        width_d=16,
        steps1=1800,
        steps2=1000,
        lr_res=3e-4,  # with so few steps, colours that overshoot have no time to settle
        ema_res=0.99,
        spread=0.7,  # so short a training leaves the prior's outskirts without digits
        samples=2000,
    ),
    "small": SMALL,
    "paper": replace(  # Table 11's sizes, Table 13's batch and section 5's evaluation
        SMALL,
        preset="paper",
        latent=144,
        width_g=128,
        width_d=64,
        steps1=6000,
        steps2=1000,
        batch2=32,
        lr_g=1e-3,
        lr_d=5e-4,
        samples=25_000,
        features="inception",
        save_every=500,
    ),
}
ON_CMNIST = ("relativistic", "mismatch", "tint", "keep", "two_colours", "padding", "spread")
# Stage I does not depend on these, so they are free to differ in a run that borrows it.
OF_THE_HEADS: tuple[str, ...] = ("head", "head_blocks", "additive", "padding", "columns", "m_error")
OF_THE_HEADS += ("relativistic_heads", "leaky", "mismatch", "tint", "keep", "ema_res")
AFTER_STAGE1 = (*metrics.AFTER_ANY_STAGE1, *OF_THE_HEADS, "spread", "variant", "lr_critic")


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for Colored-MNIST. Other sets get appendix D's heads, and less of our recipe."""
    if dataset == "cmnist":
        return PRESETS[name]
    s = replace(PRESETS[name], **{key: getattr(Settings, key) for key in ON_CMNIST})
    if dataset == "mnistcorr":  # whose stage I loses its variety to a relativistic loss
        s = replace(s, head=9, styles=32, spread=0.7, steps2=min(s.steps2, 1000))
        return replace(s, columns=8, relativistic_heads=True, leaky=True)
    head: Any = 10 if dataset in ("ccifar", "celeba") else 7
    if name == "small":  # the larger heads cost a CPU several times as much
        return Settings(head=head, steps2=1500 if head == 7 else 750)
    s = replace(s, head=head, additive=False, ema=Settings.ema)
    return replace(s, steps1=30_000, steps2=2000) if name == "paper" else s  # photos take longer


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

    def __init__(self, G: nn.Module, D: nn.Module, lr_g: float, lr_d: float, beta1: float) -> None:
        super().__init__()
        self.G, self.D, self.G_ema = G, D, deepcopy(G)
        self.lr_g, self.lr_d, self.beta1 = lr_g, lr_d, beta1  # for Adam

    def optimisers(self) -> tuple[Adam, Adam]:
        opt_g = Adam(self.G.parameters(), self.lr_g, (self.beta1, 0.99), fused=True)
        opt_d = Adam(self.D.parameters(), self.lr_d, (self.beta1, 0.99), fused=True)
        return opt_g, opt_d

    def update_average(self, i: int, ema: float) -> None:
        share = max(1 - ema, 5 / (i + 5))  # at first its memory is short, to forget the start
        average = self.G_ema.state_dict()
        for name, weight in self.G.state_dict().items():
            if weight.is_floating_point():
                average[name].lerp_(weight, share)


class Backbone(GAN):
    """An ordinary conditional GAN. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        G, D = Generator(layout, s, n_c), Discriminator(layout, s, n_c)
        super().__init__(G, D, s.lr_g, s.lr_d, beta1=0.0)
        self.layout, self.s, self.c, self.latent = layout, s, c, s.latent

    def z(self, x: Labels, spread: float = 1.0) -> Tensor:
        z, styles = spread * torch.randn(len(x), self.latent, device=x.x1.device), self.s.styles
        if not styles:
            return z
        # Ours: a smooth z has to fade a thin mark out in order to move it, but a choice can jump.
        style = styles * x.x1 + torch.randint_like(x.x1, styles)
        return torch.cat([z, 4 * one_hot(style, styles * self.layout.n1)], dim=1)

    def generate(self, x: Labels) -> Tensor:
        return self.G(self.z(x), self.c(x))

    def attempt(self, x: Labels) -> tuple[Tensor, Tensor | float]:
        return self.generate(x), 0.0

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        return self.D(y, self.c(x))

    def sample(self, x: Labels) -> Tensor:
        return self.G_ema(self.z(x, self.s.spread), self.c(x))


# ------------------------------------------------------------------------------------------------
# Stage II networks


def head_block(conv: Callable[..., nn.Module], c_in: int, c_out: int, table: int) -> nn.Sequential:
    block = nn.Sequential(conv(c_in, c_out), nn.GroupNorm(8, c_out), nn.ReLU())
    if table != 7:
        block.extend([conv(c_out, c_out), nn.GroupNorm(8, c_out)])
    return block


class Head(nn.Module):
    """Tables 7, 9 and 10: an image and γ in, an image of the same size out."""

    def __init__(
        self,
        layout: Layout,
        table: int,
        widths: tuple[int, ...],
        padding: Any = "zeros",
        columns: int = 0,
    ) -> None:
        super().__init__()
        self.layout, self.table = layout, table
        self.blocks, self.skips = nn.ModuleList(), nn.ModuleList()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1, padding_mode=padding)
        for i, (c_in, c_out) in enumerate(pairwise([layout.channels, *widths])):
            if table == 10:  # residual blocks, each of which is given γ and x1
                self.blocks.append(head_block(conv, c_in + layout.n2 + layout.n1, c_out, table))
                self.skips.append(nn.Conv2d(c_in, c_out, 1))
            else:  # a chain, whose first block is given γ
                n_c = layout.n2 + columns if i == 0 else 0
                self.blocks.append(head_block(conv, c_in + n_c, c_out, table))
        self.last = conv(widths[-1], layout.channels)
        # Ours: this keeps what D_res hands on within the range that the frozen D_mjr knows.
        self.bound: Callable[[Tensor], Tensor] = torch.tanh
        self.columns = nn.Parameter(torch.randn(columns, 1, layout.size)) if columns else None

    def forward(self, h: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        reach = self.layout.reach(x)  # (B, 1, H, W): it spreads a vector over the image
        if self.table == 10:
            c = torch.cat([gamma, one_hot(x.x1, self.layout.n1)], dim=1)
            for block, skip in zip(self.blocks, self.skips, strict=True):
                h = block(torch.cat([h, c[:, :, None, None] * reach], dim=1)) + skip(h)
        else:
            h = torch.cat([h, gamma[:, :, None, None] * reach], dim=1)
            if self.columns is not None:  # or a convolution cannot know where a zigzag turns
                line = reach - reach.amin((2, 3), keepdim=True)  # zero in an image without one
                h = torch.cat([h, self.columns * line], dim=1)
            for block in self.blocks:
                h = block(h)
        return self.bound(self.last(h))


def within_range(y: Tensor) -> Tensor:
    """Ours: a clamp that lets a tenth of the gradient through, so that a pixel can come back."""
    leaky = torch.lerp(y.clamp(-1, 1), y, 0.1)
    return leaky + (y.clamp(-1, 1) - leaky).detach()


def shape_change(before: Tensor, after: Tensor) -> Tensor:
    """Zero for a new colour or brightness. It rises when a figure fades or its ground fills."""
    before, after = ((y + 1).mean(1).flatten(1) for y in (before, after))
    return 1 - F.cosine_similarity(before, after).mean()


class ProReGen(nn.Module):
    """The backbone with a head on each of its networks. It is used as the backbone is."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, lambda x: one_hot(x.x1, layout.n1), layout.n1)
        widths = (64, 32)[: s.head_blocks]
        G_res = Head(layout, s.head, widths, s.padding, s.columns)
        D_res = Head(layout, s.head, widths[::-1])
        # Ours: D_res starts quiet. D_mjr gives huge scores to noise, and their gradients swamp it.
        D_res.last.weight.detach().mul_(0.1)
        if s.leaky:
            D_res.bound = within_range
        if s.additive:  # and G_res starts from the backbone's image
            for weight in G_res.last.parameters():
                weight.detach().mul_(0.1)
        self.res = GAN(G_res, D_res, s.lr_res, s.lr_res, beta1=0.5)

    def gamma(self, x: Labels) -> Tensor:
        return residual(self.m, x)

    def convert(self, G_res: nn.Module, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        """Eq. 6. Departure: G_res takes the backbone's finished image, not its last logits."""
        out = G_res(y_mjr, gamma, x)
        return within_range(y_mjr + 2 * out) if self.s.additive else out  # ±2: black to white

    def attempt(self, x: Labels) -> tuple[Tensor, Tensor | float]:
        """ŷ for training, and what it costs besides D's verdict."""
        y_mjr = self.mjr.sample(x)
        y_hat = self.convert(self.res.G, y_mjr, self.gamma(x), x)
        return y_hat, self.s.keep * shape_change(y_mjr, y_hat)

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 5: D_res turns a minority image into one that the frozen D_mjr can judge."""
        return self.mjr.discriminate(self.res.D(y, self.gamma(x), x), x)

    def sample(self, x: Labels) -> Tensor:
        y_mjr, gamma = self.mjr.sample(x), residual(self.m, x)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return torch.where(is_minority, self.convert(self.res.G_ema, y_mjr, gamma, x), y_mjr)


# ------------------------------------------------------------------------------------------------
# Losses: the same in both stages, which differ only in their wiring


def discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """Eq. 5 on logits: -log D(y) - log(1 - D(ŷ))."""
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def generator_loss(fake: Tensor) -> Tensor:
    """Departure: -log D(ŷ), the usual stand-in for Eq. 5's log(1 - D(ŷ)), which saturates."""
    return F.softplus(-fake).mean()


def relativistic_loss(favoured: Tensor, other: Tensor) -> Tensor:
    """Departure (Jolicoeur-Martineau, 2018): in a difference, D_mjr's offset for x1 cancels."""
    return F.softplus(other - favoured).mean()


def decoys(y: Tensor, x: Labels, layout: Layout, tint: float) -> tuple[Tensor, Labels]:
    """Departure: real images made wrong. D_res cannot spot these by knowing its few by heart."""
    if not tint:
        return y, replace(x, x2=(x.x2 + torch.randint_like(x.x2, 1, layout.n2)) % layout.n2)
    B, C = y.shape[:2]
    mix = torch.eye(C, device=y.device) + tint * torch.randn(B, C, C, device=y.device)
    return (torch.einsum("bij,bjhw->bihw", mix, y + 1) - 1).clamp(-1, 1), x


# ------------------------------------------------------------------------------------------------
# Training


def descend(optimiser: Adam, loss: Tensor, lr: float) -> None:
    optimiser.param_groups[0]["lr"] = lr
    optimiser.zero_grad()
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)  # spares the other network's weight gradients
    optimiser.step()


def falling(i: int, steps: int) -> float:
    """Ours: a factor for the rates, which falls to zero over the second half of a stage."""
    return min(1.0, 2 * (1 - i / steps))


def step(
    model: Backbone | ProReGen, batch: Split, opt_g: Adam, opt_d: Adam, lr_g: float, lr_d: float
) -> dict[str, Tensor]:
    """One update of D, and then one of G."""
    D, s, has_heads = model.discriminate, model.s, isinstance(model, ProReGen)
    is_relativistic = s.relativistic or (has_heads and s.relativistic_heads)
    y, (y_hat, cost) = data.to_float(batch.images), model.attempt(batch)

    real, fake = D(y, batch), D(y_hat.detach(), batch)
    loss_d = relativistic_loss(real, fake) if is_relativistic else discriminator_loss(real, fake)
    if has_heads and s.mismatch:
        loss_d = loss_d + relativistic_loss(real, D(*decoys(y, batch, model.layout, s.tint)))
    descend(opt_d, loss_d, lr_d)

    fake = D(y_hat, batch)
    loss_g = relativistic_loss(fake, real.detach()) if is_relativistic else generator_loss(fake)
    descend(opt_g, loss_g + cost, lr_g)
    return {"loss_g": loss_g, "loss_d": loss_d}


def train_in_two_stages(model: ProReGen, images: Split, s: Settings, run: metrics.Notebook) -> None:
    """Section 4.1. run.steps counts like range, and also seeds, saves and resumes."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = images[~is_majority].to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    learn = run.compiled(step)  # the same function, but faster with --compile

    # Stage I: an ordinary conditional GAN, on the majority
    opt_g, opt_d = model.mjr.optimisers()
    for i in run.steps("I", s.steps1, opt_g, opt_d):
        batch, decay = majority.draw(s.batch1), falling(i, s.steps1)
        run.log(learn(model.mjr, batch, opt_g, opt_d, s.lr_g * decay, s.lr_d * decay))
        model.mjr.update_average(i, s.ema)

    # Stage II: freeze it, and learn what γ changes from the minority (Eq. 5 and 6)
    model.mjr.eval().requires_grad_(False)  # eval, or batch norm's statistics would move
    opt_g, opt_d = model.res.optimisers()
    for i in run.steps("II", s.steps2, opt_g, opt_d):
        batch = minority.draw(s.batch2)
        run.log(learn(model, batch, opt_g, opt_d, s.lr_res, s.lr_res))
        model.res.update_average(i, s.ema_res)


# ------------------------------------------------------------------------------------------------
# Command line


def flags() -> argparse.ArgumentParser:
    parser = metrics.command_line("Train ProReGen-GAN, or sample from it.")
    parser.add_argument("--variant", choices=("paper", "plus"), help="plus is our own stage II")
    add = parser.add_argument_group("the paper's ablations").add_argument
    add("--single-stage", action="store_const", const=True, help="train all at once (Table 1)")
    add("--m-error", type=data.parse_share, help="make this share of γ wrong (Table 12)")
    add("--head-blocks", type=int, choices=(1, 2), help="default: 2 (Table 14)")
    add("--additive", action=argparse.BooleanOptionalAction, help="add the head's output to y_mjr")
    return parser


def main(argv: list[str] | None = None) -> None:
    command = metrics.read_command(flags(), argv, preset, AFTER_STAGE1)
    s = command.settings
    if s.variant == "plus" or s.single_stage or s.m_error or s.plain:  # these are told in beyond/
        from beyond import variants

        return variants.main("gan", argv)
    command.refuse(["lr_critic"], "it is for --variant plus.")
    command.refuse([] if s.mismatch else ["tint"], "it needs mismatch=true.")
    command.refuse([] if s.head == 9 else ["columns"], "it is for mnistcorr's heads.")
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

forward("gan", globals())

if __name__ == "__main__":
    metrics.exit_on_error(main)
