"""ProReGen-DM (section 4.4): a diffusion model that can draw the pairs it has hardly seen.

Stage I learns the backbone, a U-Net conditioned on x1, from the majority. Stage II freezes it and
learns a small residual beside each of its blocks, given γ = x2 - m(x1), from the minority.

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
from metrics import II, Count, Guidance, Levels, Real, Sampling, Weight

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW

# ------------------------------------------------------------------------------------------------
# Settings

# Adam moves every weight at about the same pace. So a weight that is multiplied by this factor,
# or whose input is, takes effect that many times sooner.
BOOST = 4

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
    steps1: Count = 8000
    batch1: int = 32
    lr: float = 2e-3
    steps2: II[Count] = 1000
    batch2: II[int] = 16
    per_pair: II[Count] = 500  # a departure: the most images of one rare pair, to balance them
    lr_res: II[float] = 4e-3
    weight_decay: II[Weight] = 0.3  # ours: it keeps stage II from memorising its few images
    sample_steps: Sampling[Levels] = 16  # a departure, for time: the paper takes all 1000
    extrapolate: Sampling[bool] = True  # a departure: DPM-Solver++'s second-order step
    guidance: Sampling[Guidance] = 1.3  # a departure: classifier-free guidance. 1 turns it off
    inject: II[bool] = True  # an ablation: stage II is given the frozen blocks' features


PAPER = Settings(preset="paper", width=80, fold=1, lr=5e-4, batch2=32)  # Tables 11 and 13
PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=2000, steps2=600, samples=1000),
    "small": Settings(samples=2000),
    "paper": replace(PAPER, steps1=30_000, sample_steps=100, samples=25_000, features="inception"),
}


def preset(name: str, dataset: str) -> Settings:
    """PRESETS is for digits. Photos need more guidance, and most of them have grain to learn."""
    if dataset in ("cmnist", "mnistcorr"):
        return PRESETS[name]
    s = replace(PRESETS[name], guidance=3.0)
    if dataset != "celeba":  # faces are smooth. Grain is settled at finer levels, in more steps
        s = replace(s, t_mean=-0.8, t_std=1.5, floor=0.003, sample_steps=max(32, s.sample_steps))
    if name == "paper":  # Table 11's 9.9M and 23M parameters
        return replace(s, width={"ccifar": 112, "celeba": 160}.get(dataset, s.width))
    if dataset == "ccifar":  # objects in varied scenes take longer to learn than faces
        return replace(s, steps1=3 * s.steps1, steps2=2 * s.steps2)
    return s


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
# Stage II networks. Departure: the paper has a second U-Net, which is given the first one's
# features. It has enough weights to memorise the minority, so we adapt the first one instead.


class Adapter(nn.Module):
    """A small residual on one frozen block. It changes nothing at first, or where c is zero.

    features = FiLM(block(h, e + shift(c)), c)
    out      = features + change(features, c)
    """

    def __init__(self, width: int, n_e: int, n_c: int, inject: bool, hidden: int = 16) -> None:
        super().__init__()
        self.inject, self.sizes = inject, [n_e, width, width]
        self.block_film = nn.Linear(n_c, sum(self.sizes), bias=False)
        self.film = nn.Linear(n_c, 2 * hidden, bias=False)
        self.read = nn.Conv2d(width, hidden, 3, 1, 1)
        self.write = nn.Conv2d(hidden, width, 1, bias=False)
        nn.init.zeros_(self.block_film.weight)
        nn.init.zeros_(self.write.weight)

    def forward(self, block: nn.Module, c: Tensor, h: Tensor, e: Tensor) -> Tensor:
        e_shift, scale, shift = self.block_film(c).split(self.sizes, dim=1)
        features = block(h, e + e_shift)  # (B, width, H, W)
        if not self.inject:  # the ablation: the minority skips the frozen block
            features = torch.where(c.any(dim=1)[:, None, None, None], h, features)
        features = features * (1 + scale[:, :, None, None]) + shift[:, :, None, None]
        scale, shift = self.film(c)[:, :, None, None].chunk(2, dim=1)  # each (B, hidden, 1, 1)
        return features + self.write(F.silu(self.read(features) * scale + shift))


class Tint(nn.Module):
    """A linear change of each pixel's colour. All pairs share the weights of each x2.

    change = y · gain(old x2) + write(read(y) · gain(old x2) · gain(new x2))
    """

    def __init__(self, layout: Layout, width: int = 12) -> None:
        super().__init__()
        self.old_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.new_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.image_film = nn.Parameter(torch.zeros(layout.n2, layout.channels))
        self.read = nn.Conv2d(layout.channels, width, 1, bias=False)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.write.weight)

    def forward(self, y: Tensor, old: Tensor, new: Tensor) -> Tensor:
        gain = (1 + BOOST * old @ self.old_film) * (1 + BOOST * new @ self.new_film)  # (B, width)
        gain = gain * new.any(dim=1, keepdim=True)  # the majority gets no change
        mixed = self.write(self.read(y + 1) * gain[:, :, None, None])  # in y + 1, black is 0
        return mixed + (y + 1) * (BOOST * old @ self.image_film)[:, :, None, None]


class Grain(nn.Module):
    """Stage I takes a grainy x2 for noise and removes it. This puts some of it back.

    change = signal · noise · network(ε, y, c, t), where ε is the noise that the guess y implies
    """

    def __init__(self, layout: Layout, n_c: int, width: int = 16) -> None:
        super().__init__()
        self.film = nn.Linear(n_c + 1, 2 * width)
        self.read = nn.Conv2d(2 * layout.channels, width, 3, 1, 1)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.write.weight)

    def forward(self, y: Tensor, y_t: Tensor, t: Tensor, c: Tensor) -> Tensor:
        signal, noise = signal_and_noise(t.expand(len(y)))
        epsilon = (y_t - signal * y) / noise  # Eq. 7, solved for ε
        e = torch.cat([BOOST * c, noise.log().flatten(1)], dim=1)  # (B, n_c + 1)
        scale, shift = self.film(e)[:, :, None, None].chunk(2, dim=1)
        h = F.silu(self.read(torch.cat([epsilon, y], dim=1)) * (1 + scale) + shift)
        # signal · noise is small at high levels, where noise hides the grain, and at the lowest
        # ones, where y_t is nearly y already.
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

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, label_mask: Tensor | int = 1) -> Tensor:
        """Departure: stage I is given y_t, as the data holds no "majority version" of an image."""
        tint, grain, adapters = self.res.values()
        gamma = residual(self.m, x)  # where it is 0, stage II adds nothing
        old, new = (-gamma).relu(), gamma.relu()  # γ = new - old, and both are one-hot: (B, n2)
        ends = x.extra * gamma.any(dim=1, keepdim=True)  # a zigzag's end points, if any
        # The old x2 is m(x1), so the adapters could read x1 from it. It is hidden along with x1.
        c = torch.cat([new, old * label_mask, ends], dim=1)
        pairs = zip(adapters.children(), self.mjr.net.blocks(), strict=True)
        blocks = [partial(adapter, block, c) for adapter, block in pairs]
        y = clean_image(self.mjr.net(y_t, t, self.mjr.c(x) * label_mask, blocks), y_t, t, self.s)
        # The tint is always given the old x2, since that is the colour which it has to take out.
        # It changes each pixel alone, so it cannot draw the hidden x1's shape.
        y = y + tint(y, old, new)
        return y + grain(y, y_t, t, c)

    def sample(self, x: Labels) -> Tensor:
        return reverse_process(self.predict, x, self.layout, self.s)


# ------------------------------------------------------------------------------------------------
# The loss, which both stages use


def denoising_loss(predict: Callable[..., Tensor], x: Split, s: Settings) -> Tensor:
    """Eq. 8, at a random noise level for each image."""
    y = data.to_float(x.images)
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


def reverse_process(net: Callable[..., Tensor], x: Labels, layout: Layout, s: Settings) -> Tensor:
    """Ho et al. (2020): from each level, draw a lower one, given y_t and the best guess at y."""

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
        (signal, noise), (signal_b, noise_b) = signal_and_noise(at(t)), signal_and_noise(at(below))
        kept = (signal / noise) / (signal_b / noise_b)  # the share of y_t's noise that stays
        y = guess = denoise(y_t, t)
        if s.extrapolate and previous:
            # DPM-Solver++ (Lu et al., 2022): extrapolate the last two guesses to the middle of this
            # step. A step's length is the change in log(signal / noise), which is -log(kept).
            previous_guess, previous_kept = previous
            y = guess + (guess - previous_guess) * kept.log() / previous_kept.log() / 2
        previous = guess, kept
        epsilon = (y_t - signal * y) / noise  # Eq. 7, solved for ε
        epsilon = kept * epsilon + (1 - kept**2).sqrt() * torch.randn_like(y_t)  # partly fresh
        y_t = signal_b * y + noise_b * epsilon  # Eq. 7, at the level below
    return denoise(y_t, levels[-1]).clamp(-1, 1)


# ------------------------------------------------------------------------------------------------
# Training

Draw = Callable[[int], Split]  # it draws a random batch of the given size

FEW_IMAGES = 500  # with a smaller minority, the adapters' rate is lowered


def adam(groups: list[dict], weight_decay: float = 0.0) -> AdamW:
    """A group of weights may have an `lr_scale`, by which `descend` multiplies the rate."""
    return AdamW(groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)


def schedule(i: int, steps: int, warm_up: int = 100) -> float:
    """Ours: a factor for the rate. It warms up, holds, and falls to zero over the second half."""
    warming, falling = (i + 1) / warm_up, 2 * (1 - i / steps)
    return min(warming, 1.0, falling)


def descend(optimiser: AdamW, loss: Tensor, lr: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def train_backbone(mjr: Backbone, draw: Draw, steps: int, s: Settings, run: metrics.Run) -> None:
    """Stage I: an ordinary conditional diffusion model. The baselines call this too."""
    optimiser = adam([{"params": mjr.parameters()}])

    @run.compiled  # on a GPU, this runs the step as one CUDA graph
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        loss = denoising_loss(mjr.predict, x, s)
        descend(optimiser, loss, lr)
        return {"loss": loss}

    for i in run.steps("I", steps, optimiser):  # like range, but it seeds, saves and resumes
        run.log(step(draw(s.batch1), s.lr * schedule(i, steps)))


def train_heads(model: ProReGen, minority: Split, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same loss, on the minority, through the adapters on the frozen backbone."""
    # Ours: only the adapters could memorise an image, so only their rate falls on a small minority.
    scales = {"adapters": min(1, len(minority) / FEW_IMAGES)}
    groups = [
        {"params": part.parameters(), "lr_scale": scales.get(name, 1)}
        for name, part in model.res.named_children()
    ]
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
