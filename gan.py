"""ProReGen-GAN (section 4.3): a conditional GAN that can draw the pairs it has hardly seen.

Stage I learns the backbone, a GAN conditioned on x1, from the majority. Stage II freezes it and
learns two small heads, conditioned on γ = x2 - m(x1), from the minority.

    python gan.py --dataset cmnist --corr 0.99      # train, score and draw; repeat it to resume
    python gan.py --corr 0.995 --variant plus       # our own stage II, in place of the paper's
    python gan.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import argparse
import json
import math
import sys
import time
import zipfile
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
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


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result. The defaults are the small preset, and our choice."""

    method: str = "proregen"
    model: str = "gan"
    dataset: str = "cmnist"
    corr: float | str = 0.99
    attributes: tuple[str, str] | None = None  # these two are for a folder of own images
    size: int | None = None
    swap: bool = False  # appendix F's ablation: x1 and x2 change places
    unseen: float | None = None  # the share of rare pairs that training never meets
    preset: str = "small"
    seed: int = 0
    latent: int = 32  # length of z
    width_g: int = 32  # channels of the layer next to the image; they double with each step away
    width_d: int = 32
    head: int = 7  # the table in appendix D that the heads follow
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
    # Ours, in place of the paper's stage II:
    variant: str = "paper"  # or "plus"


PRESETS = {
    "demo": Settings(  # when time is short, many small batches get further than a few large ones
        preset="demo",
        width_g=16,
        width_d=16,
        steps1=2000,
        steps2=1500,
        batch1=32,
        batch2=8,
        lr_g=2e-3,
        lr_d=1e-3,
        lr_res=4e-4,
        samples=2000,
    ),
    "small": Settings(),
    "paper": Settings(  # Table 11's sizes, Table 13's batch and section 5's evaluation
        preset="paper",
        latent=144,
        width_g=128,
        width_d=64,
        steps1=30_000,
        steps2=2000,
        samples=25_000,
        features="inception",
        save_every=500,
    ),
}
HEAD_ABLATIONS = ("m_error", "head_blocks", "additive")  # free to differ in --stage1, as are these:
AFTER_STAGE1 = (*HEAD_ABLATIONS, "variant", "steps2", "batch2", "lr_res", "samples", "features")


def preset(name: str, dataset: str) -> Settings:
    s, head = PRESETS[name], {"mnistcorr": 9, "ccifar": 10, "celeba": 10}.get(dataset, 7)
    is_slow = head != 7 and name != "paper"  # the larger heads cost a CPU several times as much
    return replace(s, head=head, steps2=s.steps2 // 2 if is_slow else s.steps2)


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


def misread(x: Labels, share: float, n1: int) -> Labels:
    """Table 12's error in m: a share of a batch has its x1 moved to another value.

    Batches are random, so they decide the shifts themselves. Real and fake then get the same γ.
    """
    row = torch.arange(len(x), device=x.x1.device)
    shift = (row < round(share * len(x))) * (1 + (row + x.x2.sum()) % (n1 - 1))
    return replace(x, x1=(x.x1 + shift) % n1)


# ------------------------------------------------------------------------------------------------
# Stage I networks: "DCGAN-like" in appendix D, and ours in their details


def doublings(size: int) -> int:
    """How often the generator doubles its map: 28 pixels grow from 7, and 32 or 64 from 4."""
    return (size // 4).bit_length() - 1


class Generator(nn.Module):
    def __init__(self, layout: Layout, s: Settings, n_c: int) -> None:
        super().__init__()
        n = doublings(layout.size)
        widths = [s.width_g * 2**i for i in reversed(range(n))] + [layout.channels]
        first = (widths[0], layout.size // 2**n, layout.size // 2**n)
        self.layers = nn.Sequential(
            nn.Linear(s.latent + n_c, math.prod(first)), nn.Unflatten(1, first)
        )
        for c_in, c_out in pairwise(widths):
            self.layers.extend(
                [nn.BatchNorm2d(c_in), nn.ReLU(), nn.ConvTranspose2d(c_in, c_out, 4, 2, 1)]
            )

    def forward(self, z: Tensor, c: Tensor) -> Tensor:
        return self.layers(torch.cat([z, c], dim=1)).tanh()  # (B, C, H, W)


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

    def update_average(self, i: int, ema: float) -> None:
        average = self.G_ema.state_dict()
        for name, weight in self.G.state_dict().items():
            if weight.is_floating_point():  # not AveragedModel, which reads a counter on the host
                average[name].lerp_(weight, max(1 - ema, 5 / (i + 5)))  # short memory at first


class Backbone(GAN):
    """An ordinary conditional GAN. ProReGen gives it x1 as c, and the baselines give it x2 too."""

    def __init__(self, layout: Layout, s: Settings, c: Condition, n_c: int) -> None:
        G, D = Generator(layout, s, n_c), Discriminator(layout, s, n_c)
        super().__init__(G, D, s.lr_g, s.lr_d, beta1=0.0)
        self.c, self.latent = c, s.latent

    def z(self, x: Labels) -> Tensor:
        return torch.randn(len(x), self.latent, device=x.x1.device)

    def generate(self, x: Labels) -> Tensor:
        return self.G(self.z(x), self.c(x))

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        return self.D(y, self.c(x))

    def sample(self, x: Labels) -> Tensor:
        return self.G_ema(self.z(x), self.c(x))


# ------------------------------------------------------------------------------------------------
# Stage II networks


class Head(nn.Module):
    """Tables 7, 9 and 10: an image and γ in, an image of the same size out."""

    def __init__(self, layout: Layout, table: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.layout, self.blocks, self.skips = layout, nn.ModuleList(), nn.ModuleList()
        for c_in, c_out in pairwise([layout.channels, *widths]):
            n_c = layout.n2 + layout.n1 if table == 10 else 0 if self.blocks else layout.n2
            layers = [nn.Conv2d(c_in + n_c, c_out, 3, 1, 1), nn.GroupNorm(8, c_out), nn.ReLU()]
            if table != 7:
                layers += [nn.Conv2d(c_out, c_out, 3, 1, 1), nn.GroupNorm(8, c_out)]
            self.blocks.append(nn.Sequential(*layers))
            if table == 10:
                self.skips.append(nn.Conv2d(c_in, c_out, 1))
        self.last = nn.Conv2d(widths[-1], layout.channels, 3, 1, 1)

    def forward(self, h: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        # Table 10's residual blocks each get γ and x1. Otherwise the first block gets γ alone.
        c = torch.cat([gamma, one_hot(x.x1, self.layout.n1)], dim=1) if self.skips else gamma
        planes = c[:, :, None, None] * self.layout.reach(x)  # (B, n_c, H, W)
        for i, block in enumerate(self.blocks):
            out = block(torch.cat([h, planes], dim=1) if self.skips or i == 0 else h)
            h = out + self.skips[i](h) if self.skips else out
        # Ours: tanh keeps what D_res hands on within the range that the frozen D_mjr knows.
        return self.last(h).tanh()


class ProReGen(nn.Module):
    """The backbone with a head on each of its networks. It is used as the backbone is."""

    m: Tensor

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.mjr = Backbone(layout, s, lambda x: one_hot(x.x1, layout.n1), layout.n1)
        widths = (64, 32)[: s.head_blocks]
        G_res, D_res = Head(layout, s.head, widths), Head(layout, s.head, widths[::-1])
        # Ours: D_res starts quiet. D_mjr gives huge scores to noise, and their gradients swamp it.
        D_res.last.weight.detach().mul_(0.1)
        self.res = GAN(G_res, D_res, s.lr_res, s.lr_res, beta1=0.5)

    def gamma(self, x: Labels) -> Tensor:
        """γ as training sees it, which is the true one unless --m-error is given."""
        return residual(self.m, misread(x, self.s.m_error, self.layout.n1) if self.s.m_error else x)

    def convert(self, G_res: nn.Module, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        """Eq. 6. Departure: G_res takes the backbone's image after its tanh, not before."""
        out = G_res(y_mjr, gamma, x)
        return (y_mjr + 2 * out).clamp(-1, 1) if self.s.additive else out

    def generate(self, x: Labels) -> Tensor:
        return self.convert(self.res.G, self.mjr.sample(x), self.gamma(x), x)

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 5: D_res turns a minority image into one that the frozen D_mjr can judge."""
        return self.mjr.discriminate(self.res.D(y, self.gamma(x), x), x)

    def sample(self, x: Labels) -> Tensor:
        y_mjr, gamma = self.mjr.sample(x), residual(self.m, x)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return torch.where(is_minority, self.convert(self.res.G_ema, y_mjr, gamma, x), y_mjr)

    def stages(self, train: Split) -> list["Stage"]:
        """Fit m, and lay out the training. The images move to the device once, and stay."""
        s, is_majority = self.s, self.layout.is_majority(train)
        self.m.copy_(fit_m(train[is_majority], self.layout))
        majority, minority = (train[rows].to(self.m.device) for rows in (is_majority, ~is_majority))
        return [
            Stage("I", self.mjr, self.mjr, lambda: majority.draw(s.batch1), s.steps1),
            Stage("II", self, self.res, lambda: minority.draw(s.batch2), s.steps2),
        ]


class SingleStage(ProReGen):
    """Table 1's ablation: backbone and heads learn together, from batches as lopsided as the set.

    A batch's first n rows are its minority, and only they go through the heads.
    """

    def generate(self, x: Labels) -> Tensor:
        y, n = self.mjr.generate(x), self.n
        return torch.cat([self.convert(self.res.G, y[:n], self.gamma(x[:n]), x[:n]), y[n:]])

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        h = self.res.D(y[: self.n], self.gamma(x[: self.n]), x[: self.n])
        return self.mjr.discriminate(torch.cat([h, y[self.n :]]), x)

    def stages(self, train: Split) -> list["Stage"]:
        (one, two), s, mjr, res = super().stages(train), self.s, self.mjr, self.res
        share = float((~self.layout.is_majority(train)).float().mean())
        self.n = n = min(math.ceil(share * s.batch1), s.batch2)
        G, D = nn.ModuleList([mjr.G, res.G]), nn.ModuleList([mjr.D, res.D])
        both, steps = GAN(G, D, s.lr_g, s.lr_d, mjr.beta1), s.steps1 + s.steps2
        both.G_ema = nn.ModuleList([mjr.G_ema, res.G_ema])
        return [Stage("I", self, both, lambda: two.draw()[:n].join(one.draw()[n:]), steps)]


# ------------------------------------------------------------------------------------------------
# Losses: the same in both stages, which differ only in their wiring


def discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """Eq. 5 on logits: -log D(y) - log(1 - D(ŷ))."""
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def generator_loss(fake: Tensor) -> Tensor:
    """Departure: -log D(ŷ), the usual stand-in for Eq. 5's log(1 - D(ŷ)), which saturates."""
    return F.softplus(-fake).mean()


# ------------------------------------------------------------------------------------------------
# Training

Checkpoint = dict[str, Any]
FORMAT = 1  # of checkpoint.pt


def descend(optimiser: Adam, loss: Tensor, lr: float) -> None:
    group = optimiser.param_groups[0]
    group["lr"] = lr
    optimiser.zero_grad()
    loss.backward(inputs=group["params"])  # spares the other network's weight gradients
    optimiser.step()


@dataclass(frozen=True)
class Stage:
    name: str
    model: Backbone | ProReGen  # what the loss runs through
    learner: GAN  # the part of it that is not frozen
    draw: Callable[[], Split]  # the next batch
    steps: int

    def begin(self) -> list[Adam]:
        """Freeze all but the stage's own networks, and return their optimisers."""
        self.model.eval().requires_grad_(False)  # eval, or batch norm's statistics would move
        nets = [net.train().requires_grad_(True) for net in (self.learner.G, self.learner.D)]
        fused = not next(self.model.parameters()).is_meta  # a dry run on meta has no fused kernel
        betas = (self.learner.beta1, 0.99)
        return [Adam(net.parameters(), betas=betas, fused=fused) for net in nets]

    def step(self, optimisers: list[Adam], i: int, s: Settings) -> dict[str, Tensor]:
        """Step i. It reads nothing back from the device, so a GPU never waits for it."""
        (opt_g, opt_d), nets, D = optimisers, self.learner, self.model.discriminate
        # Ours: stage I's rates fall to zero over its second half. The heads do better without that.
        decay = min(1, 2 * (1 - i / self.steps)) if self.name == "I" else 1
        batch = self.draw()
        y, y_hat = data.to_float(batch.images), self.model.generate(batch)
        loss_d = discriminator_loss(D(y, batch), D(y_hat.detach(), batch))
        descend(opt_d, loss_d, nets.lr_d * decay)
        loss_g = generator_loss(D(y_hat, batch))
        descend(opt_g, loss_g, nets.lr_g * decay)
        nets.update_average(i, s.ema)
        return {"loss_g": loss_g.detach(), "loss_d": loss_d.detach()}


def compile_networks(model: nn.Module) -> None:
    """In place, so that the weights keep their names. On a GPU, this mode records CUDA graphs."""
    for net in model.get_submodule("mjr").modules():  # plus's R1 cannot run through a graph
        if isinstance(net, Generator | Discriminator):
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
            classify = getattr(model.eval(), "classify", None)  # a causal baseline has classifiers
            with torch.compiler.set_stance("force_eager"):  # a graph overwrites its last output
                metrics.evaluate(model.sample, judge, run, asdict(s), state["seconds"], classify)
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
        self.shift = nn.Parameter(torch.zeros(layout.n2, layout.n1))  # of the backbone's condition

    def forward(self, y: Tensor, gamma: Tensor) -> Tensor:
        ends = torch.cat([gamma, -gamma], dim=1).relu()  # the x2 asked for, and the usual one
        gain = (ends @ self.gain).exp()  # (B, 1): one for each channel would not carry to new pairs
        scale = gain * (gamma @ self.scale)  # (B, width), and 0 where γ is
        return y + self.write(self.read(y + 1) * scale[:, :, None, None])


class Critic(nn.Module):
    """Two opinions. One sees shapes, but soon knows a few hundred images by heart. The other sees
    one pixel at a time, so it cannot."""

    def __init__(self, layout: Layout, s: Settings, width: int = 32) -> None:
        super().__init__()
        n_c = layout.n1 + layout.n2
        self.shapes = Discriminator(layout, replace(s, width_d=8), n_c)
        self.pixels = nn.Sequential(nn.Conv2d(layout.channels, width, 1), nn.LeakyReLU(0.2))
        self.pixels.extend([nn.Conv2d(width, width, 1), nn.LeakyReLU(0.2)])
        self.score = nn.Linear(width, 1 + n_c)

    def forward(self, y: Tensor, c: Tensor) -> Tensor:
        some = y[:, :, ::2, ::2] + 1  # not by a stride: with a 1×1 kernel, that crashes some CPUs
        scores = self.score(10 * self.pixels(some).mean((2, 3)))  # a mean varies little
        by_pixels = scores[:, 0] + (scores[:, 1:] * c).sum(1)
        return torch.stack([self.shapes(y, c), by_pixels], dim=1)  # (B, 2) logits of "real"


class Plus(ProReGen):
    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__(layout, s)
        self.res = GAN(ScaledHead(layout), Critic(layout, s), 5e-3, 2e-3, beta1=0.0)

    def through(self, head: Any, x: Labels) -> Tensor:
        """γ also moves the frozen generator's condition, for an x2 that no head could paint on."""
        gamma = residual(self.m, x)
        return head(self.mjr.G_ema(self.mjr.z(x), self.mjr.c(x) + gamma @ head.shift), gamma)

    def generate(self, x: Labels) -> Tensor:
        return self.through(self.res.G, x)

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        c = torch.cat([one_hot(x.x1, self.layout.n1), one_hot(x.x2, self.layout.n2)], dim=1)
        return self.res.D(y, c)

    def sample(self, x: Labels) -> Tensor:
        return self.through(self.res.G_ema, x).clamp(-1, 1)

    def stages(self, train: Split) -> list[Stage]:
        one, two = super().stages(train)
        return [one, PlusStage("II", self, self.res, lambda: two.draw()[:16], two.steps)]


class PlusStage(Stage):
    R1, SHIFT_COST = 3.0, 0.005

    def step(self, optimisers: list[Adam], i: int, s: Settings) -> dict[str, Tensor]:
        (opt_g, opt_d), nets, D = optimisers, self.learner, self.model.discriminate
        decay, batch = min(1, 2 * (1 - i / self.steps)), self.draw()
        y, y_hat = data.to_float(batch.images), self.model.generate(batch)
        real = D(y.requires_grad_(i % 4 == 0), batch)
        loss_d = discriminator_loss(real, D(y_hat.detach(), batch))
        if y.requires_grad:  # R1 (Mescheder et al., 2018) keeps the critic smooth. One step in four
            (slope,) = torch.autograd.grad(real.sum(), y, create_graph=True)  # pays for all four.
            loss_d = loss_d + 4 * self.R1 / 2 * slope.square().sum() / len(y)
        descend(opt_d, loss_d, nets.lr_d * decay)
        # A shift that is not needed only blurs x1. An L1 cost holds that one at zero.
        cost = self.SHIFT_COST * nets.G.get_parameter("shift").abs().sum()
        descend(opt_g, loss_g := generator_loss(D(y_hat, batch)) + cost, nets.lr_g * decay)
        nets.update_average(i, s.ema)
        return {"loss_g": loss_g.detach(), "loss_d": loss_d.detach()}


def build(layout: Layout, s: Settings) -> ProReGen:
    return (Plus if s.variant == "plus" else SingleStage if s.single_stage else ProReGen)(layout, s)


# ------------------------------------------------------------------------------------------------
# Sampling from a finished run


def sample(models: Mapping[str, Callable[..., Any]], args: argparse.Namespace) -> None:
    state = load_checkpoint(args.sample)
    method, family = state["settings"]["method"], state["settings"]["model"]
    if method not in models or family != Settings.model:
        script = family if method == "proregen" else "baselines"
        raise InputError(f"{args.sample} is a {method} {family} run. Sample it with {script}.py.")
    s, layout = Settings(**state["settings"]), Layout(**state["layout"])
    if state["step"] < s.steps1 + s.steps2:
        raise InputError(f"{args.sample} has not finished training. Resume that run first.")
    labels, out = data.requested(layout, args), data.empty_folder(args.out or Path("samples"))
    model = models[method](layout, s).to(args.device, memory_format=torch.channels_last).eval()
    model.load_state_dict(state["weights"])
    data.save_folder(out, metrics.generate(model.sample, labels, args.seed, args.device), layout)
    print(f"Wrote {len(labels)} images and metadata.jsonl in {out}")


# ------------------------------------------------------------------------------------------------
# Command line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_arguments(parser)
    metrics.add_arguments(parser)
    add, count = parser.add_argument, data.whole_number
    add("--steps1", type=count(0), help="steps of stage I (default: the preset's)")
    add("--steps2", type=count(0), help="steps of stage II (default: the preset's)")
    add("--samples", type=count(1, data.MAX_SAMPLES), help="default: the preset's; --sample: 100")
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
    parser = argparse.ArgumentParser(description="Train ProReGen-GAN, or sample from it.")
    add_arguments(parser)
    parser.add_argument("--variant", choices=("paper", "plus"), help="plus is our own stage II")
    add = parser.add_argument_group("the paper's ablations").add_argument
    add("--single-stage", action="store_true", help="train backbone and heads together (Table 1)")
    add("--m-error", type=data.parse_share, help="make this share of γ wrong (Table 12)")
    add("--head-blocks", type=int, choices=(1, 2), help="default: 2 (Table 14)")
    add("--additive", action="store_true", help="add the head's output to the backbone's image")
    args = parser.parse_args(argv)
    if args.sample:
        sample({"proregen": build}, args)
    elif args.single_stage and args.stage1:
        raise InputError("--single-stage has no stage I to take from a run. Leave --stage1 out.")
    elif args.variant == "plus" and any(vars(args)[k] for k in ("single_stage", *HEAD_ABLATIONS)):
        raise InputError("the ablations change the paper's stage II. Leave --variant plus out.")
    else:
        experiment(build, settings_from(args), args)


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes the run.")
