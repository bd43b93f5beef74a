"""ProReGen-DM (section 4.4): a diffusion model that can draw the pairs it has hardly seen.

Stage I learns the backbone, a U-Net conditioned on x1, from the majority. Stage II freezes it and
learns a second U-Net, given its features and γ = x2 - m(x1), from the minority.

    python ddpm.py --dataset cmnist --corr 0.99     # train, score and draw; repeat it to resume
    python ddpm.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

import data
import metrics
from data import InputError, Labels, Layout, Split

# ------------------------------------------------------------------------------------------------
# Settings

T = 1000  # noise levels, numbered from 0


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """All that decides a run's result. The defaults are the small preset, and our choice."""

    model: str = "ddpm"
    width: int = 32  # channels of the U-Net's first level; the others have twice as many
    fold: Literal[1, 2, 4] = 2  # so many pixels a side become one, with their colours as channels
    predict: Literal["y", "epsilon"] = "y"  # a departure: Eq. 8's ε needs far more steps
    favour_middle: bool = True  # a departure: train most at the noise levels that settle shapes
    warm_start: bool = True  # a departure: stage II starts from stage I's weights
    inject: bool = True  # stage II is given stage I's features
    steps1: int = 8000
    steps2: int = 2000
    batch1: int = 32
    batch2: int = 32
    lr: float = 2e-3
    lr_res: float = 2e-3
    sample_steps: int = 16  # T is ancestral sampling, and fewer is DDIM
    guidance: float = 1.0  # 1 is none
    samples: int = 2000
    features: str = "oracle"
    save_every: int = 100  # steps
    variant: str = "paper"  # or beyond/plus.py


PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=2000, steps2=600, samples=1000),
    "small": Settings(),
    "paper": Settings(  # Table 11's sizes, Table 13's batch and section 5's evaluation
        preset="paper",
        width=80,
        fold=1,
        steps1=30_000,
        steps2=4000,
        lr=5e-4,
        lr_res=5e-4,
        sample_steps=100,  # a departure: at T, sampling alone would take the grid two days
        samples=25_000,
        features="inception",
        save_every=500,
    ),
}
# Stage I does not depend on these, so they are free to differ in a run that borrows it.
AFTER_STAGE1 = (
    *metrics.AFTER_ANY_STAGE1,
    "sample_steps",
    "guidance",
    "inject",
    "warm_start",
    "variant",
)


def preset(name: str, dataset: str) -> Settings:
    s = PRESETS[name]
    if name == "paper":  # Table 11's 9.9M and 23M parameters
        s = replace(s, width={"ccifar": 112, "celeba": 160}.get(dataset, s.width))
    return s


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
# Stage I networks: the paper says "U-Net", and the details are ours


class Block(nn.Module):
    """A residual block. The embedding e, of t and the condition, scales and shifts its channels."""

    def __init__(self, width: int, n_e: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, 1, 1) for _ in range(2))
        self.norm, self.film = nn.GroupNorm(8, width), nn.Linear(n_e, 2 * width)

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        scale, shift = self.film(e)[:, :, None, None].chunk(2, dim=1)
        return h + self.conv2(F.silu(self.norm(self.conv1(F.silu(h))) * (1 + scale) + shift))


class Middle(nn.Module):
    """A fully connected block. It sees the whole map at once, which settles the overall shape."""

    def __init__(self, width: int, side: int, n_e: int) -> None:
        super().__init__()
        n = width * side**2
        self.norm, self.film = nn.GroupNorm(8, width), nn.Linear(n_e, 256)
        self.read, self.write = nn.Linear(n, 128), nn.Linear(128, n)

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        scale, shift = self.film(e).chunk(2, dim=1)
        code = F.layer_norm(self.read(self.norm(h).flatten(1)), [128])
        return h + self.write(F.silu(code * (1 + scale) + shift)).view(h.shape)


class UNet(nn.Module):
    def __init__(self, layout: Layout, s: Settings, n_c: int) -> None:
        super().__init__()
        if s.width % 8:
            raise InputError(f"width is {s.width}. Give a multiple of 8, for the group norms.")
        side, n_y = layout.size // s.fold, layout.channels * s.fold**2  # of the folded image
        n_e = 4 * s.width  # the embedding's length
        n = (side // 7).bit_length() - 1  # halvings, down to 7 or 8 pixels
        widths = [s.width] + [2 * s.width] * n
        self.widths = [*widths, widths[-1]]  # of what descend returns
        self.register_buffer("frequencies", torch.logspace(-3, -1, 16), persistent=False)
        self.from_t, self.from_c = nn.Linear(32, n_e), nn.Linear(n_c, n_e, bias=False)
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(n_e, n_e), nn.SiLU())
        self.position = nn.Parameter(torch.zeros(s.width, side, side))
        self.first = nn.Sequential(nn.PixelUnshuffle(s.fold), nn.Conv2d(n_y, s.width, 3, 1, 1))
        self.last = nn.Sequential(nn.Conv2d(s.width, n_y, 3, 1, 1), nn.PixelShuffle(s.fold))
        self.halve = nn.ModuleList(nn.Conv2d(a, b, 2, 2) for a, b in pairwise(widths))
        self.double_ = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairwise(widths))
        self.down = nn.ModuleList(Block(width, n_e) for width in widths)
        self.down.append(Middle(widths[-1], side // 2**n, n_e))
        self.up = nn.ModuleList(Block(width, n_e) for width in widths)

    def embedding(self, t: Tensor, c: Tensor) -> Tensor:
        angles = t[:, None] * self.get_buffer("frequencies")
        return self.embed(self.from_t(torch.cat([angles.sin(), angles.cos()], 1)) + self.from_c(c))

    def descend(self, y_t: Tensor, e: Tensor, injected: Sequence[Tensor] = ()) -> list[Tensor]:
        """The features after each down block and after the middle block."""
        h, features = self.first(y_t) + self.position, []
        for i, block in enumerate(self.down):
            h = block(h, e)
            if injected:
                h = h + injected[i]
            features.append(h)
            if i < len(self.halve):
                h = self.halve[i](h)
        return features

    def forward(self, y_t: Tensor, t: Tensor, c: Tensor, injected: Sequence[Tensor] = ()) -> Tensor:
        e = self.embedding(t, c)
        *skips, h = self.descend(y_t, e, injected)
        for i in reversed(range(len(self.up))):  # nothing is injected on the way up
            if i < len(self.double_):
                h = self.double_[i](h) + skips[i]
            h = self.up[i](h, e)
        return self.last(h).float()  # (B, C, H, W)


class Backbone(nn.Module):
    """An ordinary conditional DDPM. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        super().__init__()
        self.net, self.lr = UNet(layout, s, n_c), s.lr
        self.layout, self.s, self.c = layout, s, c

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, keep: Tensor) -> Tensor:
        """ε or y. Where keep (B, 1) is false the labels are hidden, which guidance needs."""
        return self.net(y_t, t, self.c(x) * keep)

    def features(self, y_t: Tensor, t: Tensor, x: Labels, keep: Tensor) -> list[Tensor]:
        return self.net.descend(y_t, self.net.embedding(t, self.c(x) * keep))

    def sample(self, x: Labels) -> Tensor:
        return reverse_process(self.predict, x, self.layout, self.s)


# ------------------------------------------------------------------------------------------------
# Stage II networks


class Residual(nn.Module):
    """A U-Net of the backbone's design, and a 1×1 convolution for each feature that it is given."""

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.net, self.lr = UNet(layout, s, layout.n2 + layout.n_extra), s.lr_res
        self.injections = nn.ModuleList(nn.Conv2d(w, w, 1) for w in self.net.widths if s.inject)
        for weight in self.injections.parameters():
            nn.init.zeros_(weight)  # ours, after ControlNet: at first they disturb nothing

    def forward(self, y_t: Tensor, t: Tensor, gamma: Tensor, features: list[Tensor]) -> Tensor:
        injected = [conv(h) for conv, h in zip(self.injections, features, strict=True)]
        return self.net(y_t, t, gamma, injected)


class ProReGen(nn.Module):
    """The backbone and the U-Net that reads it. It is used as the backbone is."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, lambda x: one_hot(x.x1, layout.n1), layout.n1)
        self.res = Residual(layout, s)

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, keep: Tensor) -> Tensor:
        """Departure: stage I sees y_t itself. The paper's "majority version" is not in the data."""
        features = self.mjr.features(y_t, t, x, keep) if self.s.inject else []
        gamma = torch.cat([residual(self.m, x), x.extra], dim=1)  # m cannot predict end points
        return self.res(y_t, t, gamma * keep, features)

    def sample(self, x: Labels) -> Tensor:
        is_rare = residual(self.m, x).any(dim=1)  # where γ = 0, stage I stands alone
        parts = (self.mjr, data.rows_of(~is_rare)), (self, data.rows_of(is_rare))

        def predict(y_t: Tensor, t: Tensor, x: Labels, keep: Tensor) -> Tensor:
            out = torch.empty_like(y_t)
            for net, rows in parts:
                if len(rows):
                    out[rows] = net.predict(y_t[rows], t, x[rows], keep[rows])
            return out

        return reverse_process(predict, x, self.layout, self.s)

    def copy_backbone(self) -> None:
        """All but the layer that reads the condition, since γ is not x1."""
        own = {"from_c.weight": self.res.net.from_c.weight}
        self.res.net.load_state_dict(self.mjr.net.state_dict() | own)


# ------------------------------------------------------------------------------------------------
# Losses: the same in both stages, which differ only in their wiring


def signal_and_noise(t: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 7's √ᾱ_t and √(1 - ᾱ_t), each (B, 1, 1, 1), with the linear β of Ho et al. (2020)."""
    beta = torch.linspace(1e-4, 0.02, T, device=t.device)
    alpha_bar = (1 - beta).cumprod(0)[t].view(-1, 1, 1, 1)
    return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()


def forward_process(y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 7's y_t, and the ε that went into it."""
    (signal, noise), epsilon = signal_and_noise(t), torch.randn_like(y)
    return signal * y + noise * epsilon, epsilon


def clean_image(out: Tensor, y_t: Tensor, t: Tensor, s: Settings) -> Tensor:
    """The y that a network's output stands for. From ε, that is Eq. 7 solved for y."""
    signal, noise = signal_and_noise(t)
    return (y_t - noise * out) / signal if s.predict == "epsilon" else out


def denoising_loss(model: Backbone | ProReGen, batch: Split, s: Settings) -> Tensor:
    """Eq. 8. Ours: one image in ten has its labels hidden, so that any run can be guided."""
    y = data.to_float(batch.images)
    u = torch.rand(len(y), device=y.device)
    if s.favour_middle:
        u = (torch.randn_like(u) - 0.6).sigmoid()
    t = (T * u).long()
    y_t, epsilon = forward_process(y, t)
    out = model.predict(y_t, t, batch, keep=torch.rand(len(y), 1, device=y.device) >= 0.1)
    if s.predict == "epsilon":
        return F.mse_loss(out, epsilon)
    # Errors in y shrink with the noise. Scaling them back up, within a limit, keeps detail in play.
    _, noise = signal_and_noise(t)
    return ((out - y).square() / noise.square().clamp(min=0.2)).mean()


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
    with metrics.half_precision(batch.x1.device):
        loss = denoising_loss(model, batch, s)
    optimiser.param_groups[0]["lr"] = lr
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return {"loss": loss}


def train_in_two_stages(model: ProReGen, images: Split, s: Settings, run: metrics.Notebook) -> None:
    """Section 4.1. run.steps counts like range, and also seeds, saves and resumes."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = images[~is_majority].to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    learn = run.compiled(step)  # the same function, but faster with --compile

    # Stage I: an ordinary conditional diffusion model, on the majority
    optimiser = adam(model.mjr)
    for i in run.steps("I", s.steps1, optimiser):
        batch, lr = majority.draw(s.batch1), s.lr * schedule(i, s.steps1)
        run.log(learn(model.mjr, batch, optimiser, lr, s))

    # Stage II: freeze it, and learn what γ changes from the minority
    model.mjr.eval().requires_grad_(False)
    optimiser = adam(model.res)
    for i in run.steps("II", s.steps2, optimiser):
        if i == 0 and s.warm_start:
            model.copy_backbone()
        batch, lr = minority.draw(s.batch2), s.lr_res * schedule(i, s.steps2)
        run.log(learn(model, batch, optimiser, lr, s))


# ------------------------------------------------------------------------------------------------
# Sampling

Denoiser = Callable[[Tensor, Tensor], Tensor]  # y_t and t to the best guess at the clean image


def ancestral(denoise: Denoiser, y_t: Tensor) -> Tensor:
    """Ho et al. (2020): from each level, draw the one below given y_t and the guess at y."""
    levels = torch.arange(T, device=y_t.device).flip(0)[:, None]
    for t, below in pairwise(levels):
        (signal, noise), (signal_b, noise_b) = signal_and_noise(t), signal_and_noise(below)
        alpha = (signal / signal_b).square()
        mean = signal_b * (1 - alpha) * denoise(y_t, t) + alpha.sqrt() * noise_b.square() * y_t
        y_t = mean / noise.square() + (1 - alpha).sqrt() * noise_b / noise * torch.randn_like(y_t)
    return denoise(y_t, levels[-1])


def ddim(denoise: Denoiser, y_t: Tensor, steps: int) -> Tensor:
    """Song et al. (2021): long steps with no fresh noise. Ours: they shorten towards t = 0."""
    u = torch.linspace(1, 1 / steps, steps, device=y_t.device)[:, None]
    levels = ((T - 1) * u**2).long()
    for t, below in pairwise(levels):
        (signal, noise), (signal_b, noise_b) = signal_and_noise(t), signal_and_noise(below)
        y = denoise(y_t, t)
        y_t = signal_b * y + noise_b * (y_t - signal * y) / noise
    return denoise(y_t, levels[-1])


def reverse_process(net: Callable[..., Tensor], x: Labels, layout: Layout, s: Settings) -> Tensor:
    keep = torch.ones(len(x), 1, dtype=torch.bool, device=x.x1.device)

    def denoise(y_t: Tensor, t: Tensor) -> Tensor:
        with metrics.half_precision(keep.device):
            out = net(y_t, t, x, keep)
            if s.guidance != 1:  # go further in the direction in which the labels move it
                out = torch.lerp(net(y_t, t, x, ~keep), out, s.guidance)
        return clean_image(out, y_t, t, s).clamp(-1, 1)

    y_T = torch.randn(len(x), layout.channels, layout.size, layout.size, device=keep.device)
    return ancestral(denoise, y_T) if s.sample_steps == T else ddim(denoise, y_T, s.sample_steps)


# ------------------------------------------------------------------------------------------------
# Command line


def flags() -> argparse.ArgumentParser:
    parser = metrics.command_line("Train ProReGen-DM, or sample from it.")
    metrics.add_diffusion_arguments(parser, T)
    add = parser.add_argument
    add("--variant", choices=("paper", "plus"), help="plus is our own stage II")
    add("--no-inject", dest="inject", action="store_const", const=False, help="an ablation of ours")
    return parser


def main(argv: list[str] | None = None) -> None:
    command = metrics.read_command(flags(), argv, preset, AFTER_STAGE1)
    s = command.settings
    if s.variant == "plus":  # this is told in beyond/
        from beyond import variants

        return variants.main("ddpm", argv)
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

forward("ddpm", globals())

if __name__ == "__main__":
    metrics.exit_on_error(main)
