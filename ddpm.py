"""ProReGen-DM (section 4.4): a diffusion model that can draw the pairs it has hardly seen.

Stage I learns the backbone, a U-Net conditioned on x1, from the majority. Stage II freezes it and
learns a second U-Net, given γ = x2 - m(x1) and the first one's features, from the minority.

    python ddpm.py --dataset cmnist --corr 0.99     # train, score and draw; repeat it to resume
    python ddpm.py --sample RUN --x1 7 --x2 blue --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import data
import metrics
from data import Labels, Layout, Split
from metrics import II, Count, Guidance, Levels, Real, Sampling

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

# ------------------------------------------------------------------------------------------------
# Settings

T = 1000  # noise levels, numbered from 0
FINE = 150  # at levels below this, the shapes are settled and only fine grain still changes
LABEL_DROPOUT = 0.1  # the share of training images without labels, for classifier-free guidance


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """Each setting is also a flag. Those marked II affect stage II alone."""

    model: str = "ddpm"
    width: int = 32  # channels of the U-Net's first level; the others have twice as many
    fold: Literal[1, 2, 4] = 2  # pixel unshuffle: a square this wide becomes one pixel's channels
    predict: Literal["y", "v", "epsilon"] = "y"  # a departure: Eq. 8's ε needs far more steps
    favour_middle: bool = True  # a departure: t is logit-normal, so middle levels are trained most
    t_mean: Real = -0.4  # the mean of that logit. A lower one favours the finer levels
    t_std: float = 1.2  # its standard deviation
    floor: float = 0.05  # the loss stops gaining weight once the noise's variance is below this
    mirror: bool = False  # half of the training images are flipped from left to right
    steps1: Count = 8000
    batch1: int = 32
    lr: float = 2e-3
    steps2: II[Count] = 750
    batch2: II[int] = 32
    lr_res: II[float] = 1e-3
    few_images: II[Count] = 400  # ours: with a smaller minority, lr_res falls in proportion
    keep_labels: II[bool] = False  # ours: the second U-Net keeps the first one's label embedding
    sample_steps: Sampling[Levels] = 16  # a departure, for time: the paper takes all 1000
    extrapolate: Sampling[bool] = True  # a departure: DPM-Solver++'s second-order step
    guidance: Sampling[Guidance] = 1.3  # a departure: classifier-free guidance. 1 turns it off


PAPER = Settings(preset="paper", width=80, fold=1, lr=5e-4, lr_res=2.5e-4)  # Tables 11 and 13
PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=2000, steps2=450, samples=1000),
    "small": Settings(samples=2000),
    "paper": replace(PAPER, steps1=30_000, sample_steps=100, samples=25_000, features="inception"),
}


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for digits. Photos need more guidance, and most of them have grain to learn."""
    if dataset in ("cmnist", "mnistcorr"):
        return replace(PRESETS[name], dataset=dataset)
    s = replace(PRESETS[name], dataset=dataset, guidance=3.0)
    if dataset != "celeba":  # faces are smooth. Grain is settled at finer levels, in more steps
        s = replace(s, t_mean=-0.8, t_std=1.5, floor=0.003, sample_steps=max(32, s.sample_steps))
    if name == "paper" and dataset == "ccifar":  # Table 11's 9.9M parameters
        return replace(s, width=112, mirror=True, steps2=1500, few_images=200, keep_labels=True)
    if name == "paper":
        return replace(s, width=160) if dataset == "celeba" else s  # Table 11's 23M
    if dataset == "ccifar":  # objects in varied scenes take longer to learn, and to memorise
        return replace(s, steps1=3 * s.steps1, steps2=2 * s.steps2, few_images=200)
    return s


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
    """A residual block with FiLM: the embedding e, of t and c, scales and shifts its channels."""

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
        # Ours: a gated skip carries y_t's fine grain to the output. Predicting v implies a skip as
        # well, but a fixed one, which leaves faint noise on a plain background.
        return (self.last(h) + self.gate(h) * y_t).float()  # (B, C, H, W)


class Backbone(nn.Module):
    """An ordinary conditional DDPM. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        super().__init__()
        self.layout, self.s, self.c, self.net = layout, s, c, UNet(layout, s, n_c)

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, label_mask: Tensor | int = 1) -> Tensor:
        """A guess at y. Where label_mask is 0 the labels are hidden, which guidance needs."""
        return clean_image(self.net(y_t, t, self.c(x) * label_mask), y_t, t, self.s)

    def sample(self, x: Labels) -> Tensor:
        return reverse_process(self.predict, x, self.layout, self.s)


# ------------------------------------------------------------------------------------------------
# Stage II networks (section 4.4)


class SecondUNet(nn.Module):
    """Of the backbone's design, and conditioned on γ. On its way down, each of the frozen U-Net's
    features is added to its own, through a 1 × 1 convolution."""

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.net = UNet(layout, s, layout.n2 + layout.n_extra)
        widths = self.net.widths[: len(self.net.down)]
        self.injections = nn.ModuleList(nn.Conv2d(width, width, 1) for width in widths)
        for weight in self.injections.parameters():
            nn.init.zeros_(weight)  # ours, after ControlNet: at first they disturb nothing

    def start_from(self, first: UNet, m: Tensor, s: Settings) -> None:
        """Ours, after ControlNet: it begins as a copy of the first U-Net, which it then adapts."""
        weights = first.state_dict()
        of_x1 = weights.pop("from_c.weight")  # (n_e, n1): that reads x1, where this one reads γ
        self.net.load_state_dict(weights, strict=False)
        if s.keep_labels:  # stage I learnt to draw each x2 when given the x1 that usually has it
            self.net.from_c.weight.detach()[:, : m.shape[1]] = of_x1 @ F.normalize(m, p=1, dim=0)

    def forward(self, y_t: Tensor, t: Tensor, c: Tensor, features: list[Tensor]) -> Tensor:
        def with_added(block: Callable, given: Tensor, h: Tensor, e: Tensor) -> Tensor:
            return block(h, e) + given

        blocks: list[Callable] = list(self.net.blocks())
        for i, injection in enumerate(self.injections):
            blocks[i] = partial(with_added, blocks[i], injection(features[i]))
        return self.net(y_t, t, c, blocks)


class ProReGen(nn.Module):
    """The backbone, and a second U-Net that takes over wherever γ is not 0."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, partial(x1_of, layout), layout.n1)
        self.res = self.heads(layout, s)

    def heads(self, layout: Layout, s: Settings) -> SecondUNet:
        return SecondUNet(layout, s)

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, label_mask: Tensor | int = 1) -> Tensor:
        """Departure: both U-Nets are given y_t, as the data holds no "majority version" of it."""
        features: list[Tensor] = []

        def noting(block: nn.Module, h: Tensor, e: Tensor) -> Tensor:
            features.append(block(h, e))
            return features[-1]

        blocks = [partial(noting, block) for block in self.mjr.net.blocks()]
        usual = self.mjr.net(y_t, t, self.mjr.c(x) * label_mask, blocks)
        gamma = residual(self.m, x)  # guidance hides x1, and never γ
        if self.s.keep_labels:  # the embedding knows only one-hot labels, so γ loses its -1
            gamma = gamma.relu()
        rare = self.res(y_t, t, torch.cat([gamma, x.extra], dim=1), features)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return clean_image(torch.where(is_minority, rare, usual), y_t, t, self.s)

    def sample(self, x: Labels) -> Tensor:
        return reverse_process(self.predict, x, self.layout, self.s)


# ------------------------------------------------------------------------------------------------
# The loss, which both stages use


def denoising_loss(predict: Callable[..., Tensor], x: Split, s: Settings) -> Tensor:
    """Eq. 8, at a random noise level for each image."""
    y = data.to_float(x.images)
    if s.mirror:
        y = torch.where(torch.rand(len(y), 1, 1, 1, device=y.device) < 0.5, y.flip(3), y)
    label_mask = torch.rand(len(y), 1, device=y.device) >= LABEL_DROPOUT
    u = torch.rand(len(y), device=y.device)
    if s.favour_middle:
        u = (s.t_std * torch.randn_like(u) + s.t_mean).sigmoid()
    t = (T * u).long().clamp(max=T - 1)
    (signal, noise), epsilon = signal_and_noise(t), torch.randn_like(y)
    y_t = signal * y + noise * epsilon  # Eq. 7
    with metrics.half_precision(y.device):
        error = (predict(y_t, t, x, label_mask) - y).square()
    weight = {
        "epsilon": (signal / noise).square(),  # this makes it the error in ε, which is Eq. 8
        "v": 1 / noise.square(),
        "y": 1 / noise.square().clamp(min=s.floor),  # v's, so that fine detail counts
    }[s.predict]
    return (weight * error).mean()


# ------------------------------------------------------------------------------------------------
# Sampling


def kept_noise(t: Tensor, below: Tensor) -> Tensor:
    """The share of level t's noise that is still there at a level below."""
    (signal, noise), (signal_b, noise_b) = signal_and_noise(t), signal_and_noise(below)
    return (signal / noise) / (signal_b / noise_b)


def ancestral_step(y_t: Tensor, y: Tensor, t: Tensor, below: Tensor) -> Tensor:
    """Ho et al. (2020): a draw from q(y_below | y_t, y), for a guess at y."""
    (signal, noise), (signal_b, noise_b) = signal_and_noise(t), signal_and_noise(below)
    epsilon, kept = (y_t - signal * y) / noise, kept_noise(t, below)  # Eq. 7, solved for ε
    epsilon = kept * epsilon + (1 - kept**2).sqrt() * torch.randn_like(y_t)  # partly fresh
    return signal_b * y + noise_b * epsilon  # Eq. 7, at the level below


def reverse_process(net: Callable[..., Tensor], x: Labels, layout: Layout, s: Settings) -> Tensor:
    """From pure noise down to an image: guess at y, and draw the level below."""

    def at(level: int) -> Tensor:
        return torch.full((1,), level, device=x.x1.device)

    def denoise(y_t: Tensor, level: int) -> Tensor:
        with metrics.half_precision(y_t.device):
            y = net(y_t, at(level), x)
            if s.guidance != 1 and level >= FINE:  # amplify the change that the labels make
                y = torch.lerp(net(y_t, at(level), x, label_mask=0), y, s.guidance)
        # At the top level, an error in ε is 150 times as large in y.
        return y.clamp(-1, 1) if s.predict == "epsilon" else y

    n = s.sample_steps
    levels = [max((T - 1) * i**2 // n**2, i - 1) for i in range(n, 0, -1)]  # ours: denser near 0
    y_t = torch.randn(len(x), layout.channels, layout.size, layout.size, device=x.x1.device)
    previous = None
    for t, below in pairwise(levels):
        y = guess = denoise(y_t, t)
        # Departure: DPM-Solver++ (Lu et al., 2022) extends the line through the last two guesses to
        # the middle of this step. A step's length is its change in log(signal / noise).
        length = -kept_noise(at(t), at(below)).log()
        if s.extrapolate and previous:
            previous_guess, previous_length = previous
            y = guess + (guess - previous_guess) * length / previous_length / 2
        previous = guess, length
        y_t = ancestral_step(y_t, y, at(t), at(below))
    return denoise(y_t, levels[-1]).clamp(-1, 1)


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # it draws a random batch of the given size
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


def denoising_step(predict: Callable, s: Settings, optimiser: Adam, x: Split, lr: float) -> Losses:
    """One step on Eq. 8."""
    loss = denoising_loss(predict, x, s)
    descend(optimiser, loss, lr)
    return {"loss": loss}


def train_backbone(mjr: Backbone, draw: Draw, steps: int, s: Settings, run: metrics.Run) -> None:
    """Stage I: an ordinary conditional diffusion model. The baselines call this too."""
    optimiser = adam(mjr)
    step = run.compiled(partial(denoising_step, mjr.predict, s, optimiser))  # a CUDA graph on a GPU
    for i in run.steps("I", steps, optimiser):  # like range, but it seeds, saves and resumes
        run.log(step(draw(s.batch1), s.lr * schedule(i, steps)))


def train_heads(model: ProReGen, minority: Split, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same loss, on the minority, for the second U-Net beside the frozen one."""
    optimiser = adam(model.res)
    step = run.compiled(partial(denoising_step, model.predict, s, optimiser))
    # Ours: at its full rate, the second U-Net would learn a small minority by heart.
    lr_res = s.lr_res * (len(minority) / max(len(minority), s.few_images))
    for i in run.steps("II", s.steps2, optimiser):
        if i == 0:  # and not when a stopped run goes on
            model.res.start_from(model.mjr.net, model.m, s)
        run.log(step(minority.draw(s.batch2), lr_res * schedule(i, s.steps2)))


def train(model: ProReGen, images: Split, s: Settings, run: metrics.Run | None = None) -> None:
    """Section 4.1: the whole method."""
    run = run or metrics.Run(model, s)  # a command gives one that also saves and resumes
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = images[~is_majority].to(run.device)
    model.m.copy_(fit_m(images[is_majority], model.layout))  # Eq. 2
    train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)
    train_heads(model, minority, s, run)


SCRIPT = metrics.Script(preset, ProReGen, train)  # the flags, the run's folder and the scores

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
