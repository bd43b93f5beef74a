"""ProReGen-DM (section 4.4): a diffusion model that can draw the pairs it has hardly seen.

Stage I learns the backbone, a U-Net conditioned on x1, from the majority. Stage II freezes it and
learns a small residual beside each of its blocks, given γ = x2 - m(x1), from the minority.

    python ddpm.py --dataset cmnist --corr 0.99     # train, score and draw; repeat it to resume
    python ddpm.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW

import data
import metrics
from data import Labels, Layout, Split
from metrics import II, Count, Guidance, Levels, Real, Sampling, Weight

# ------------------------------------------------------------------------------------------------
# Settings

T = 1000  # noise levels, numbered from 0
FINE = 150  # the levels below this settle the grain, and no longer the shapes


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """Each is a flag too. Those marked II are for stage II alone."""

    model: str = "ddpm"
    width: int = 32  # channels of the U-Net's first level; the others have twice as many
    fold: Literal[1, 2, 4] = 2  # so many pixels a side become one, with their colours as channels
    predict: Literal["y", "v", "epsilon"] = "y"  # a departure: Eq. 8's ε needs far more steps
    favour_middle: bool = True  # a departure: t is logit-normal, so middle levels are trained most
    t_mean: Real = -0.4  # of that logit. A lower mean favours the finer levels
    t_std: float = 1.2
    floor: float = 0.05  # the loss stops gaining weight once the noise's variance is below this
    steps1: Count = 8000
    batch1: int = 32
    lr: float = 2e-3
    steps2: II[Count] = 1000
    batch2: II[int] = 16
    per_pair: II[Count] = 500  # a departure: a larger rare pair would crowd the others out
    lr_res: II[float] = 4e-3
    weight_decay: II[Weight] = 0.3  # ours: it holds stage II back from copying its few images
    sample_steps: Sampling[Levels] = 16  # a departure, for time: the paper takes all 1000
    extrapolate: Sampling[bool] = True  # a departure: without it, so few steps lose fine detail
    guidance: Sampling[Guidance] = 1.3  # a departure: classifier-free, towards x1. 1 is none
    inject: II[bool] = True  # an ablation: stage II is given the frozen blocks' features


PAPER = Settings(preset="paper", width=80, fold=1, lr=5e-4, batch2=32)  # Tables 11 and 13
PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=2000, steps2=600, samples=1000),
    "small": Settings(samples=2000),
    "paper": replace(PAPER, steps1=30_000, sample_steps=100, samples=25_000, features="inception"),
}


def preset(name: str, dataset: str) -> Settings:
    s = PRESETS[name]
    if name == "paper":  # Table 11's 9.9M and 23M parameters
        s = replace(s, width={"ccifar": 112, "celeba": 160}.get(dataset, s.width))
    elif dataset == "ccifar":  # objects in varied scenes take longer to learn than faces
        s = replace(s, steps1=2 * s.steps1, steps2=2 * s.steps2)
    return s if dataset in ("cmnist", "mnistcorr") else replace(s, guidance=3.0)  # photos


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
# The noise levels (Eq. 7)


def signal_and_noise(t: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 7's √ᾱ_t and √(1 - ᾱ_t), each (B, 1, 1, 1), with the linear β of Ho et al. (2020)."""
    beta = torch.linspace(1e-4, 0.02, T, device=t.device)
    alpha_bar = (1 - beta).cumprod(0)[t].view(-1, 1, 1, 1)
    return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()


def clean_image(out: Tensor, y_t: Tensor, t: Tensor, s: Settings) -> Tensor:
    """The y that a network's output stands for: Eq. 7, solved for y."""
    if s.predict == "y":
        return out
    signal, noise = signal_and_noise(t)
    return signal * y_t - noise * out if s.predict == "v" else (y_t - noise * out) / signal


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
            raise data.InputError(f"width is {s.width}. Give a multiple of 8, for the group norms.")
        side, n_y = layout.size // s.fold, layout.channels * s.fold**2  # of the folded image
        n_e = 4 * s.width  # the embedding's length
        n = (side // 7).bit_length() - 1  # halvings, down to 7 or 8 pixels
        widths = [s.width] + [2 * s.width] * n
        self.widths = [*widths, widths[-1], *widths]  # of each block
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
        self.gate = nn.Sequential(nn.Conv2d(s.width, s.fold**2, 1), nn.PixelShuffle(s.fold))
        for weight in self.gate.parameters():
            nn.init.zeros_(weight)

    def blocks(self) -> list[nn.Module]:
        return [*self.down, *self.up]

    def forward(self, y_t: Tensor, t: Tensor, c: Tensor, blocks: Sequence[Callable] = ()) -> Tensor:
        """Stage II passes `blocks` of its own, which wrap these."""
        blocks, skips = blocks or self.blocks(), []
        down, up = blocks[: len(self.down)], blocks[len(self.down) :]
        angles = t[:, None] * self.get_buffer("frequencies")
        e = self.embed(self.from_t(torch.cat([angles.sin(), angles.cos()], 1)) + self.from_c(c))
        h = self.first(y_t) + self.position
        for i, block in enumerate(down):
            skips.append(h := block(h, e))
            if i < len(self.halve):
                h = self.halve[i](h)
        for i in reversed(range(len(up))):
            if i < len(self.double_):
                h = self.double_[i](h) + skips[i]
            h = up[i](h, e)
        # Ours: fine grain need not pass through every layer. Predicting v has such a skip too, but
        # one that cannot close, and leaves a haze on a plain ground.
        return (self.last(h) + self.gate(h) * y_t).float()  # (B, C, H, W)


class Backbone(nn.Module):
    """An ordinary conditional DDPM. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        super().__init__()
        self.layout, self.s, self.c, self.net = layout, s, c, UNet(layout, s, n_c)

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, keep: Tensor | int = 1) -> Tensor:
        """A guess at y. Where keep is 0 the labels are hidden, which guidance needs."""
        return clean_image(self.net(y_t, t, self.c(x) * keep), y_t, t, self.s)

    def sample(self, x: Labels) -> Tensor:
        return reverse_process(self.predict, x, self.layout, self.s)


# ------------------------------------------------------------------------------------------------
# Stage II networks. Departure: the paper has a second U-Net, which is given the first one's
# features. That learns a few hundred images by heart, so here the first one does the denoising.


class Adapter(nn.Module):
    """A small residual on one frozen block's features. It is zero at first, and wherever c is."""

    def __init__(self, width: int, n_e: int, n_c: int, inject: bool, hidden: int = 16) -> None:
        super().__init__()
        self.inject, self.sizes = inject, [n_e, width, width]
        self.steer = nn.Linear(n_c, sum(self.sizes), bias=False)
        self.film = nn.Linear(n_c, 2 * hidden, bias=False)
        self.read = nn.Conv2d(width, hidden, 3, 1, 1)
        self.write = nn.Conv2d(hidden, width, 1, bias=False)
        nn.init.zeros_(self.steer.weight)
        nn.init.zeros_(self.write.weight)

    def forward(self, block: nn.Module, c: Tensor, h: Tensor, e: Tensor) -> Tensor:
        to_e, scale, shift = self.steer(c).split(self.sizes, dim=1)
        features = block(h, e + to_e)
        h = features if self.inject else features.where(~c.any(dim=1)[:, None, None, None], h)
        h = h * (1 + scale[:, :, None, None]) + shift[:, :, None, None]
        scale, shift = self.film(c)[:, :, None, None].chunk(2, dim=1)
        return h + self.write(F.silu(self.read(h) * scale + shift))


class Tint(nn.Module):
    """A linear change of each pixel, in which all pairs share what each x2 teaches."""

    def __init__(self, layout: Layout, width: int = 12) -> None:
        super().__init__()
        self.A, self.B = (nn.Parameter(torch.zeros(layout.n2, width)) for _ in range(2))
        self.U = nn.Parameter(torch.zeros(layout.n2, layout.channels))
        self.read = nn.Conv2d(layout.channels, width, 1, bias=False)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.write.weight)

    def forward(self, y: Tensor, old: Tensor, new: Tensor) -> Tensor:
        gain = (1 + 4 * old @ self.A) * (1 + 4 * new @ self.B) * new.any(dim=1, keepdim=True)
        mixed = self.write(self.read(y + 1) * gain[:, :, None, None])
        return mixed + (y + 1) * (4 * old @ self.U)[:, :, None, None]


class Grain(nn.Module):
    """It gives back some of what stage I took for noise, which would wipe a grainy x2 away."""

    def __init__(self, layout: Layout, n_c: int, width: int = 16) -> None:
        super().__init__()
        self.film = nn.Linear(n_c + 1, 2 * width)
        self.read = nn.Conv2d(2 * layout.channels, width, 3, 1, 1)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.write.weight)

    def forward(self, y: Tensor, y_t: Tensor, t: Tensor, c: Tensor) -> Tensor:
        signal, noise = signal_and_noise(t.expand(len(y)))
        epsilon = (y_t - signal * y) / noise  # Eq. 7, solved for ε
        e = torch.cat([4 * c, noise.log().flatten(1)], dim=1)  # the 4 makes c learn faster
        scale, shift = self.film(e)[:, :, None, None].chunk(2, dim=1)
        h = F.silu(self.read(torch.cat([epsilon, y], dim=1)) * (1 + scale) + shift)
        # It fades at the top levels, where noise hides the grain, and at the lowest, where y_t ≈ y.
        return signal * noise * self.write(h) * c.any(dim=1)[:, None, None, None]


class ProReGen(nn.Module):
    """The backbone with an adapter on each block, and two small changes to its guess at y."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, lambda x: one_hot(x.x1, layout.n1), layout.n1)
        n_c = 2 * layout.n2 + layout.n_extra
        adapters = [Adapter(width, 4 * s.width, n_c, s.inject) for width in self.mjr.net.widths]
        self.res = nn.ModuleDict({"tint": Tint(layout), "grain": Grain(layout, n_c)})
        self.res["adapters"] = nn.ModuleList(adapters)

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, keep: Tensor | int = 1) -> Tensor:
        """Departure: stage I sees y_t itself. The paper's "majority version" is not in the data."""
        tint, grain, adapters = self.res.values()
        gamma = residual(self.m, x)  # where it is 0, none of them adds anything
        old, new = (-gamma).relu(), gamma.relu()  # the usual x2, and the one asked for
        ends = x.extra * gamma.any(dim=1, keepdim=True)  # a zigzag's, which m cannot predict
        c = torch.cat([new, old * keep, ends], dim=1)  # `old` would give a hidden x1 away
        pairs = zip(adapters.children(), self.mjr.net.blocks(), strict=True)
        blocks = [partial(adapter, block, c) for adapter, block in pairs]
        y = clean_image(self.mjr.net(y_t, t, self.mjr.c(x) * keep, blocks), y_t, t, self.s)
        y = y + tint(y, old, new)
        return y + grain(y, y_t, t, c)

    def sample(self, x: Labels) -> Tensor:
        return reverse_process(self.predict, x, self.layout, self.s)


# ------------------------------------------------------------------------------------------------
# The loss, which both stages use


def denoising_loss(predict: Callable[..., Tensor], x: Split, s: Settings) -> Tensor:
    """Eq. 8, at a random noise level for each image."""
    y = data.to_float(x.images)
    keep = torch.rand(len(y), 1, device=y.device) >= 0.1  # ours: guidance needs some without x1
    u = torch.rand(len(y), device=y.device)
    if s.favour_middle:
        u = (s.t_std * torch.randn_like(u) + s.t_mean).sigmoid()
    t = (T * u).long().clamp(max=T - 1)
    (signal, noise), epsilon = signal_and_noise(t), torch.randn_like(y)
    y_t = signal * y + noise * epsilon  # Eq. 7
    with metrics.half_precision(y.device):
        error = (predict(y_t, t, x, keep) - y).square()
    weight = {
        "epsilon": (signal / noise).square(),  # this makes it the error in ε, which is Eq. 8
        "v": 1 / noise.square(),
        "y": 1 / noise.square().clamp(min=s.floor),  # v's weight keeps fine detail in play
    }[s.predict]
    return (weight * error).mean()


# ------------------------------------------------------------------------------------------------
# Sampling


def reverse_process(net: Callable[..., Tensor], x: Labels, layout: Layout, s: Settings) -> Tensor:
    """Ho et al. (2020): from each level, draw a lower one, given y_t and the best guess at y."""

    def at(level: int) -> Tensor:
        return torch.full((1,), level, device=x.x1.device)

    def denoise(y_t: Tensor, level: int) -> Tensor:
        with metrics.half_precision(y_t.device):
            y = net(y_t, at(level), x)
            if s.guidance != 1 and level >= FINE:  # go further the way that the labels move it
                y = torch.lerp(net(y_t, at(level), x, keep=0), y, s.guidance)
        # At the top level, an error in ε is 150 times as large in y.
        return y.clamp(-1, 1) if s.predict == "epsilon" else y

    n = s.sample_steps  # ours: they grow shorter towards level 0
    levels = [max((T - 1) * i**2 // n**2, i - 1) for i in range(n, 0, -1)]
    y_t = torch.randn(len(x), layout.channels, layout.size, layout.size, device=x.x1.device)
    last = None
    for t, below in pairwise(levels):
        (signal, noise), (signal_b, noise_b) = signal_and_noise(at(t)), signal_and_noise(at(below))
        y = guess = denoise(y_t, t)
        kept = (signal / noise) / (signal_b / noise_b)  # the share of y_t's noise that stays
        if s.extrapolate and last:  # Lu et al. (2022): what the guess will be half a step on
            last_guess, last_kept = last  # a step is as long as the logarithm of its `kept`
            y = guess + (guess - last_guess) * kept.log() / last_kept.log() / 2
        last = guess, kept
        epsilon = (y_t - signal * y) / noise  # Eq. 7, solved for ε
        epsilon = kept * epsilon + (1 - kept**2).sqrt() * torch.randn_like(y_t)
        y_t = signal_b * y + noise_b * epsilon
    return denoise(y_t, levels[-1]).clamp(-1, 1)


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # a batch of so many images


def adam(groups: list[dict], weight_decay: float = 0.0) -> AdamW:
    """A group of weights may have a `pace`, which is its share of the rate."""
    return AdamW(groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)


def schedule(i: int, steps: int) -> float:
    """Ours: a factor for the rate. It warms up, holds, and falls to zero over the second half."""
    warming, falling = (i + 1) / 100, 2 * (1 - i / steps)
    return min(warming, 1.0, falling)


def descend(optimiser: AdamW, loss: Tensor, lr: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = lr * group.get("pace", 1)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def train_backbone(mjr: Backbone, draw: Draw, steps: int, s: Settings, run: metrics.Run) -> None:
    """Stage I: an ordinary conditional diffusion model. The baselines call this too."""
    optimiser = adam([{"params": mjr.parameters()}])

    @run.compiled  # one graph on a GPU
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        loss = denoising_loss(mjr.predict, x, s)
        descend(optimiser, loss, lr)
        return {"loss": loss}

    for i in run.steps("I", steps, optimiser):  # as range, but it seeds, saves and resumes
        run.log(step(draw(s.batch1), s.lr * schedule(i, steps)))


def train_heads(model: ProReGen, minority: Split, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same loss, on the minority, through the adapters on the frozen backbone."""
    # Ours: only the adapters see enough to learn an image by heart, so few images slow them down.
    paces = {"adapters": min(1, len(minority) / 500)}
    parts = model.res.named_children()
    groups = [{"params": part.parameters(), "pace": paces.get(name, 1)} for name, part in parts]
    optimiser = adam(groups, s.weight_decay)
    # Ours: x2 lies in colour and grain more than in shape, so stage II trains at finer levels.
    finer = replace(s, t_mean=-1.0, floor=min(s.floor, 0.01))

    @run.compiled
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        loss = denoising_loss(model.predict, x, finer)
        descend(optimiser, loss, lr)
        return {"loss": loss}

    for i in run.steps("II", s.steps2, optimiser):
        run.log(step(minority.draw(s.batch2), s.lr_res * schedule(i, s.steps2)))


def train(model: ProReGen, images: Split, s: Settings, run: metrics.Run) -> None:
    """Section 4.1: the whole method."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = model.layout.evened(images[~is_majority], s.per_pair).to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)
    train_heads(model, minority, s, run)


SCRIPT = metrics.Script(preset, ProReGen, train)  # the flags, the run's folder and the scores

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
