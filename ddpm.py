"""ProReGen-DM (section 4.4): a diffusion model that can draw the pairs it has hardly seen.

Stage I learns the backbone, a U-Net conditioned on x1, from the majority. Stage II freezes it and
learns a second U-Net, given its features and γ = x2 - m(x1), from the minority.

    python ddpm.py --dataset cmnist --corr 0.99     # train, score and draw; repeat it to resume
    python ddpm.py --corr 0.995 --variant plus      # our own stage II, in place of the paper's
    python ddpm.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import argparse
import json
import math
import sys
import time
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim import Adam

import data
import metrics
from data import InputError, Labels, Layout, Split

# ------------------------------------------------------------------------------------------------
# Settings

T = 1000  # noise levels, numbered from 0


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result. The defaults are the small preset, and our choice."""

    method: str = "proregen"
    model: str = "ddpm"
    dataset: str = "cmnist"
    corr: float | str = 0.99
    attributes: tuple[str, str] | None = None  # these two are for a folder of own images
    size: int | None = None
    swap: bool = False  # appendix F's ablation: x1 and x2 change places
    unseen: float | None = None  # the share of rare pairs that training never meets
    preset: str = "small"
    seed: int = 0
    width: int = 32  # channels of the U-Net's first level; the others have twice as many
    fold: int = 2  # so many pixels a side become one, with their colours as channels
    predict: str = "y"  # the clean image, a departure: Eq. 8's "epsilon" needs far more steps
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
    # Ours, in place of the paper's stage II:
    variant: str = "paper"  # or "plus"


PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=2000, steps2=600, samples=1000),
    "small": Settings(),
    "paper": Settings(  # Table 11's sizes, Table 13's batch and section 5's evaluation
        preset="paper",
        width=80,
        fold=1,
        predict="epsilon",
        favour_middle=False,
        warm_start=False,
        steps1=60_000,
        steps2=6000,
        lr=5e-4,
        lr_res=5e-4,
        sample_steps=100,  # a departure: at T, sampling alone would take the grid two days
        samples=25_000,
        features="inception",
        save_every=500,
    ),
}
SAMPLING = ("sample_steps", "guidance")  # free to differ in --sample, and with these in --stage1:
AFTER_STAGE1 = (*SAMPLING, "inject", "variant", "steps2", "batch2", "lr_res", "samples", "features")


def preset(name: str, dataset: str) -> Settings:
    s, wider = PRESETS[name], {"ccifar": 112, "celeba": 160}  # Table 11's 9.9M and 23M
    return replace(s, width=wider.get(dataset, s.width)) if name == "paper" else s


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
        side, n_e, n_y = layout.size // s.fold, 4 * s.width, layout.channels * s.fold**2
        n = (side // 7).bit_length() - 1  # halvings, down to 7 or 8 pixels
        widths = [s.width] + [2 * s.width] * n
        self.widths = [*widths, widths[-1]]  # of what descend returns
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
        angles = t[:, None] * torch.logspace(-3, -1, 16, device=t.device)
        return self.embed(self.from_t(torch.cat([angles.sin(), angles.cos()], 1)) + self.from_c(c))

    def descend(self, y_t: Tensor, e: Tensor, injected: Sequence[Tensor] = ()) -> list[Tensor]:
        """The features after each down block and after the middle block."""
        h, features = self.first(y_t) + self.position, []
        for i, block in enumerate(self.down):
            h = block(h, e) + injected[i] if injected else block(h, e)
            features.append(h)
            h = self.halve[i](h) if i < len(self.halve) else h
        return features

    def forward(self, y_t: Tensor, t: Tensor, c: Tensor, injected: Sequence[Tensor] = ()) -> Tensor:
        e = self.embedding(t, c)
        *skips, h = self.descend(y_t, e, injected)
        for i in reversed(range(len(self.up))):  # nothing is injected on the way up
            h = self.up[i](self.double_[i](h) + skips[i] if i < len(self.double_) else h, e)
        return self.last(h)  # (B, C, H, W)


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
        is_minority = residual(self.m, x).any(dim=1)[:, None, None, None]

        def predict(*inputs: Any) -> Tensor:  # where γ = 0, stage I stands alone
            return torch.where(is_minority, self.predict(*inputs), self.mjr.predict(*inputs))

        return reverse_process(predict, x, self.layout, self.s)

    def copy_backbone(self) -> None:
        """All but the layer that reads the condition, since γ is not x1."""
        own = {"from_c.weight": self.res.net.from_c.weight}
        self.res.net.load_state_dict(self.mjr.net.state_dict() | own)

    def stages(self, train: Split) -> list["Stage"]:
        """Fit m, and lay out the training. The images move to the device once, and stay."""
        s, is_majority = self.s, self.layout.is_majority(train)
        self.m.copy_(fit_m(train[is_majority], self.layout))
        majority, minority = (train[rows].to(self.m.device) for rows in (is_majority, ~is_majority))
        return [
            Stage("I", self.mjr, self.mjr, lambda: majority.draw(s.batch1), s.steps1),
            Stage("II", self, self.res, lambda: minority.draw(s.batch2), s.steps2),
        ]


# ------------------------------------------------------------------------------------------------
# Losses: the same in both stages, which differ only in their wiring


def signal_and_noise(t: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 7's √ᾱ_t and √(1 - ᾱ_t), each (B, 1, 1, 1), with the linear β of Ho et al. (2020)."""
    alpha_bar = (1 - torch.linspace(1e-4, 0.02, T, device=t.device)).cumprod(0)[t].view(-1, 1, 1, 1)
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
    t = (T * ((torch.randn_like(u) - 0.6).sigmoid() if s.favour_middle else u)).long()
    y_t, epsilon = forward_process(y, t)
    out = model.predict(y_t, t, batch, keep=torch.rand(len(y), 1, device=y.device) >= 0.1)
    if s.predict == "epsilon":
        return F.mse_loss(out, epsilon)
    # Errors in y shrink with the noise. Scaling them back up, within a limit, keeps detail in play.
    _, noise = signal_and_noise(t)
    return ((out - y).square() / noise.square().clamp(min=0.2)).mean()


# ------------------------------------------------------------------------------------------------
# Training

Checkpoint = dict[str, Any]
FORMAT = 1  # of checkpoint.pt


@dataclass(frozen=True)
class Stage:
    name: str
    model: Backbone | ProReGen  # what the loss runs through
    learner: "Backbone | Residual | Heads"  # the part of it that is not frozen
    draw: Callable[[], Split]  # the next batch
    steps: int
    loss: Callable[[Any, Split, Settings], Tensor] = denoising_loss

    def begin(self) -> list[Adam]:
        """Freeze all but the stage's own networks, and return their optimiser."""
        self.model.eval().requires_grad_(False)
        self.learner.train().requires_grad_(True)
        fused = not next(self.model.parameters()).is_meta  # a dry run on meta has no fused kernel
        return [Adam(self.learner.parameters(), betas=(0.9, 0.99), fused=fused)]

    def step(self, optimisers: list[Adam], i: int, s: Settings) -> dict[str, Tensor]:
        """Step i. It reads nothing back from the device, so a GPU never waits for it."""
        if i == 0 and s.warm_start and type(self.model) is ProReGen:
            self.model.copy_backbone()
        (optimiser,) = optimisers
        scale = min((i + 1) / 100, 1, 2 * (1 - i / self.steps))  # ours: warm up, hold, fall to 0
        optimiser.param_groups[0]["lr"] = self.learner.lr * scale
        loss = self.loss(self.model, self.draw(), s)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return {"loss": loss.detach()}


def compile_networks(model: nn.Module) -> None:
    """In place, so that the weights keep their names. On a GPU, this mode records CUDA graphs."""
    for net in model.modules():
        if isinstance(net, UNet):
            net.compile(mode="reduce-overhead")


def train(model: nn.Module, stages: list[Stage], s: Settings, state: Checkpoint, run: Path) -> None:
    """Carry on from state["step"], which counts through all the stages."""
    end = 0
    for stage in stages:
        start, end = end, end + stage.steps
        optimisers = stage.begin()
        if start < state["step"] < end:
            for optimiser, saved in zip(optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
        for first in range(state["step"], end, s.save_every):
            began, steps = time.perf_counter(), []
            for step in range(first, last := min(first + s.save_every, end)):
                torch.manual_seed(hash((s.seed, step)))  # so a resumed run draws the same numbers
                steps.append(stage.step(optimisers, step - start, s))
            losses = {k: float(sum(step[k] for step in steps)) / len(steps) for k in steps[0]}
            weights = model.state_dict()  # a last step can spoil them before any loss shows it
            if not math.isfinite(sum(losses.values()) + sum(w.sum() for w in weights.values())):
                raise InputError(
                    f"the loss became non-finite after step {first}, whose checkpoint is kept. "
                    "Start a run with another --seed, or lower the rates in Settings."
                )
            took = time.perf_counter() - began
            state |= {"step": last, "seconds": state["seconds"] + took}
            state["optimisers"] = [optimiser.state_dict() for optimiser in optimisers]
            row = {"stage": stage.name, "step": last, "seconds": state["seconds"]}
            state["log"].append(row | losses)
            save_checkpoint(run, state | {"weights": weights})
            shown = "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
            left = f"{(end - last) * took / len(steps):.0f} s left in this stage"
            print(f"stage {stage.name} {last - start}/{stage.steps}  {shown}  {left}", flush=True)


def save_checkpoint(run: Path, state: Checkpoint) -> None:
    (run / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in state["log"]))
    torch.save(state, run / "checkpoint.tmp")
    (run / "checkpoint.tmp").replace(run / "checkpoint.pt")  # atomic: a kill leaves the old one


def load_checkpoint(run: Path) -> Checkpoint:
    path = run / "checkpoint.pt"
    if not path.is_file():
        raise InputError(f"{run} holds no checkpoint.pt. Restore it, or name another folder.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise ValueError("bad checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format"]
    except Exception as error:  # damage shows as many different types
        raise InputError(f"{path} is damaged. Restore it, or train into a new --out.") from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, not {FORMAT}. Update ProReGen.")
    return state


def load_matching(run: Path, s: Settings, layout: Layout, but: Collection[str] = ()) -> Checkpoint:
    """A checkpoint to build on, provided that its settings and its images are these."""
    state = load_checkpoint(run)
    for name, there in (asdict(Settings()) | state["settings"]).items():  # older runs lack some
        if name not in but and there != getattr(s, name):
            raise InputError(
                f"{run} has other settings: {name} is {there} there and {getattr(s, name)} here. "
                "Match them, or name another folder."
            )
    if Layout(**state["layout"]) != layout:
        raise InputError(f"the images or labels have changed since {run}. Name another folder.")
    return state


def load_stage1(run: Path, s: Settings, layout: Layout) -> Checkpoint:
    """An earlier run's state, as it was when its stage I ended."""
    state = load_matching(run, s, layout, but=AFTER_STAGE1)
    if state["step"] < s.steps1:
        raise InputError(f"--stage1 {run} has not finished stage I. Resume that run first.")
    log = [row for row in state["log"] if row["stage"] == "I"]
    weights = {name: w for name, w in state["weights"].items() if name.startswith("mjr.")}
    seconds = log[-1]["seconds"] if log else 0.0
    return {"weights": weights, "step": s.steps1, "seconds": seconds, "log": log}


def experiment(make_model: Callable[..., Any], s: Settings, args: argparse.Namespace) -> None:
    """Train, or resume, and score. The model has ProReGen's two methods, stages and sample."""
    dataset, run = data.for_training(args), args.out or default_folder(s)
    state: Checkpoint = {"weights": {}, "step": 0, "seconds": 0.0, "log": []}
    if args.stage1:
        state = load_stage1(args.stage1, s, dataset.layout)
    state |= {"format": FORMAT, "settings": asdict(s), "layout": asdict(dataset.layout)}
    torch.manual_seed(s.seed)
    model = make_model(dataset.layout, s).to(args.device, memory_format=torch.channels_last)
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / "lock").acquire(timeout=0)  # let go even when the process is killed
    except Timeout:
        raise InputError(f"another process is using {run}. Wait, or change --out.") from None
    with lock:
        if any((run / name).exists() for name in ("checkpoint.pt", "results.json", "samples.npz")):
            state = load_matching(run, s, dataset.layout)
        if not (run / "results.json").exists():
            judge = metrics.Judge(dataset, args.data_dir, args.device, s.features, s.preset)
            model.load_state_dict(model.state_dict() | state["weights"])
            stages = model.stages(dataset.train)
            save_checkpoint(run, state | {"weights": model.state_dict()})
            print(f"Training {run} on {args.device} from step {state['step']}", flush=True)
            if getattr(args, "compile", False):
                compile_networks(model)
            train(model, stages, s, state, run)
            with torch.compiler.set_stance("force_eager"):  # a graph overwrites its last output
                metrics.evaluate(model.eval().sample, judge, run, asdict(s), state["seconds"])
        print(f"{run} is finished\n{metrics.table(metrics.load_results(run))}")


# ------------------------------------------------------------------------------------------------
# Ours, and not in the paper: --variant plus, another stage II. docs/method.md measures each part.


class ScaledHead(nn.Module):
    """It changes each pixel by an amount that γ scales, so all pairs share what each x2 teaches."""

    def __init__(self, layout: Layout, width: int = 16) -> None:
        super().__init__()
        self.read = nn.Conv2d(layout.channels, width, 1, bias=False)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        self.write.weight.detach().mul_(0.1)
        self.scale = nn.Parameter(torch.randn(layout.n2, width) / 2)
        self.gain = nn.Parameter(torch.zeros(2 * layout.n2, 1))  # a dark image needs a larger step

    def forward(self, y: Tensor, gamma: Tensor) -> Tensor:
        ends = torch.cat([gamma, -gamma], dim=1).relu()  # the x2 asked for, and the usual one
        gain = (ends @ self.gain).exp()  # (B, 1): one for each channel would not carry to new pairs
        scale = gain * (gamma @ self.scale)  # (B, width), and 0 where γ is
        return y + self.write(self.read(y + 1) * scale[:, :, None, None])


class Heads(nn.Module):
    """E makes a minority image's "majority version", and G turns that back."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.G, self.E, self.lr = ScaledHead(layout), ScaledHead(layout), 1e-2


class Plus(ProReGen):
    """No second U-Net, which would learn a few images by heart: stage I draws every shape."""

    res: Any

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__(layout, s)
        self.res = Heads(layout)

    def sample(self, x: Labels) -> Tensor:
        return self.res.G(self.mjr.sample(x), residual(self.m, x)).clamp(-1, 1)

    def stages(self, train: Split) -> list[Stage]:
        one, two = super().stages(train)
        return [one, replace(two, draw=lambda: two.draw()[:16], loss=round_trip_loss)]


def round_trip_loss(model: Plus, batch: Split, s: Settings) -> Tensor:
    """Eq. 4's wiring, with adding noise and removing it in the frozen VAE's place."""
    y, gamma = data.to_float(batch.images), residual(model.m, batch)
    t = torch.randint(400, (len(y),), device=y.device)  # above that, little of y comes through
    y_t, _ = forward_process(y_mjr := model.res.E(y, gamma), t)
    y_hat = clean_image(model.mjr.predict(y_t, t, batch, keep=y.new_ones(len(y), 1)), y_t, t, s)
    # The first term holds E to images that stage I knows, since G will meet no others.
    return F.mse_loss(y_hat, y_mjr) + F.mse_loss(model.res.G(y_hat, gamma), y)


def build(layout: Layout, s: Settings) -> ProReGen:
    return (Plus if s.variant == "plus" else ProReGen)(layout, s)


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
    levels = ((T - 1) * torch.linspace(1, 1 / steps, steps, device=y_t.device)[:, None] ** 2).long()
    for t, below in pairwise(levels):
        (signal, noise), (signal_b, noise_b) = signal_and_noise(t), signal_and_noise(below)
        y = denoise(y_t, t)
        y_t = signal_b * y + noise_b * (y_t - signal * y) / noise
    return denoise(y_t, levels[-1])


def reverse_process(net: Callable[..., Tensor], x: Labels, layout: Layout, s: Settings) -> Tensor:
    keep = torch.ones(len(x), 1, dtype=torch.bool, device=x.x1.device)

    def denoise(y_t: Tensor, t: Tensor) -> Tensor:
        out = net(y_t, t, x, keep)
        if s.guidance != 1:  # go further in the direction in which the labels move the prediction
            out = torch.lerp(net(y_t, t, x, ~keep), out, s.guidance)
        return clean_image(out, y_t, t, s).clamp(-1, 1)

    y_T = torch.randn(len(x), layout.channels, layout.size, layout.size, device=keep.device)
    return ancestral(denoise, y_T) if s.sample_steps == T else ddim(denoise, y_T, s.sample_steps)


def sample(models: Mapping[str, Callable[..., Any]], args: argparse.Namespace) -> None:
    state = load_checkpoint(args.sample)
    method, family = state["settings"]["method"], state["settings"]["model"]
    if method not in models or family != Settings.model:
        script = family if method == "proregen" else "baselines"
        raise InputError(f"{args.sample} is a {method} {family} run. Sample it with {script}.py.")
    s, layout = Settings(**state["settings"]), Layout(**state["layout"])
    s = replace(s, **{k: v for k, v in vars(args).items() if v is not None and k in SAMPLING})
    if state["step"] < s.steps1 + s.steps2:
        raise InputError(f"{args.sample} has not finished training. Resume that run first.")
    labels, out = data.requested(layout, args), data.empty_folder(args.out or Path("samples"))
    model = models[method](layout, s).to(args.device, memory_format=torch.channels_last).eval()
    model.load_state_dict(state["weights"])
    data.save_folder(out, metrics.generate(model.sample, labels, args.seed, args.device), layout)
    print(f"Wrote {len(labels)} images and metadata.jsonl in {out}")


# ------------------------------------------------------------------------------------------------
# Command line


def parse_guidance(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) > 100:
        raise argparse.ArgumentTypeError(f"give a number from 0 to 100, not {text}")
    return float(text) or 1.0  # people turn it off with 0 as often as with 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_arguments(parser)
    metrics.add_arguments(parser)
    add, count = parser.add_argument, data.whole_number
    add("--steps1", type=count(0), help="steps of stage I (default: the preset's)")
    add("--steps2", type=count(0), help="steps of stage II (default: the preset's)")
    add("--samples", type=count(1, data.MAX_SAMPLES), help="default: the preset's; --sample: 100")
    add("--sample-steps", type=count(1, T), help=f"{T}: ancestral sampling. Fewer: DDIM")
    add("--guidance", type=parse_guidance, help="classifier-free; try 2 (default: 1, which is off)")
    add("--stage1", type=Path, metavar="RUN", help="take stage I from this run on the same data")
    add("--compile", action="store_true", help="try torch.compile; not yet checked on a GPU")
    add("--out", type=Path, help="default: a folder under runs/; --sample: samples/")
    add("--sample", type=Path, metavar="RUN", help="do not train: draw from this finished run")
    add("--x1", help="with --sample: the value of x1 (default: each in turn)")
    add("--x2", help="with --sample: the value of x2 (default: each in turn)")
    add("--balance", action="store_true", help="with --sample: draw what evens the set out")


def settings_from(args: argparse.Namespace) -> Settings:
    if args.x1 is not None or args.x2 is not None or args.balance:
        raise InputError("--x1, --x2 and --balance choose what --sample draws. Add --sample RUN.")
    given = {k: v for k, v in vars(args).items() if v is not None and hasattr(Settings, k)}
    if args.stage1:
        given.setdefault("steps1", load_checkpoint(args.stage1)["settings"]["steps1"])
    return replace(preset(args.preset, args.dataset), **given | data.chosen(args))


def default_folder(s: Settings) -> Path:
    named = {k: getattr(s, k) for k in ("method", "model", "dataset", "corr", "preset")}
    usual = replace(preset(s.preset, s.dataset), attributes=s.attributes, size=s.size, **named)
    changed = [f"{k}={v}" for k, v in asdict(s).items() if v != getattr(usual, k) and k != "seed"]
    named["dataset"] = data.short_name(s.dataset, s.attributes, s.size)
    return Path("runs", "-".join([*map(str, named.values()), f"seed{s.seed}", *changed]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train ProReGen-DM, or sample from it.")
    add_arguments(parser)
    parser.add_argument("--variant", choices=("paper", "plus"), help="plus is our own stage II")
    add = parser.add_argument_group("our ablation").add_argument
    add("--no-inject", dest="inject", action="store_false", help="hide stage I's features from II")
    args = parser.parse_args(argv)
    if args.sample:
        sample({"proregen": build}, args)
    elif args.variant == "plus" and not args.inject:
        raise InputError("--no-inject changes the paper's stage II. Leave --variant plus out.")
    else:
        experiment(build, settings_from(args), args)


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes the run.")
