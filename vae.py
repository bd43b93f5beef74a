"""ProReGen-VAE (section 4.2): a conditional VAE that can draw the pairs it has hardly seen.

Stage I learns the backbone, a VAE conditioned on x1, from the majority. Stage II freezes it and
learns two small heads, conditioned on γ = x2 - m(x1), from the minority.

    python vae.py --dataset cmnist --corr 0.99      # train, score and draw; repeat it to resume
    python vae.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

"Ours" marks what the paper leaves open, and "departure" where we differ. See docs/method.md.
"""

import argparse
import json
import math
import sys
import time
import zipfile
from collections.abc import Callable, Collection, Mapping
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
    model: str = "vae"
    dataset: str = "cmnist"
    corr: float | str = 0.99
    attributes: tuple[str, str] | None = None  # these two are for a folder of own images
    size: int | None = None
    swap: bool = False  # appendix F's ablation: x1 and x2 change places
    unseen: float | None = None  # the share of rare pairs that training never meets
    preset: str = "small"
    seed: int = 0
    latent: int = 16  # length of z
    width: int = 32  # channels of the layer next to the image; they double with each step away
    hidden: int = 256  # of the encoder's fully connected layer
    beta: float = 1.0  # the weight of the KL term in Eq. 3
    head: int = 7  # the table in appendix D that the heads follow
    steps1: int = 6000
    steps2: int = 1500
    batch1: int = 64
    batch2: int = 16
    lr: float = 2e-3
    lr_res: float = 2e-3  # both heads
    samples: int = 10_000
    features: str = "oracle"
    save_every: int = 100  # steps


PRESETS = {
    "demo": Settings(preset="demo", width=16, steps1=1500, steps2=600, samples=2000),
    "small": Settings(),
    "paper": Settings(  # Table 11's sizes, Table 13's batch and section 5's evaluation
        preset="paper",
        width=128,
        hidden=600,
        steps1=30_000,
        steps2=3000,
        batch1=32,
        batch2=32,
        lr=5e-4,
        samples=25_000,
        features="inception",
        save_every=500,
    ),
}
AFTER_STAGE1 = ("steps2", "batch2", "lr_res", "samples", "features")  # free to differ in --stage1


def preset(name: str, dataset: str) -> Settings:
    s, head = PRESETS[name], {"mnistcorr": 8, "ccifar": 10, "celeba": 10}.get(dataset, 7)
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


# ------------------------------------------------------------------------------------------------
# Stage I networks: "a stack of convolutions" in appendix D, and ours in their details


def doublings(size: int) -> int:
    """How often the decoder doubles its map: 28 pixels grow from 7, and 32 or 64 from 4."""
    return (size // 4).bit_length() - 1


class Decoder(nn.Module):
    def __init__(self, layout: Layout, s: Settings, n_c: int) -> None:
        super().__init__()
        n = doublings(layout.size)
        widths = [s.width * 2**i for i in reversed(range(n))] + [layout.channels]
        first = (widths[0], layout.size // 2**n, layout.size // 2**n)
        # A hidden layer mixes z with c, so that z can mean one style in every class.
        self.layers = nn.Sequential(nn.Linear(s.latent + n_c, 128), nn.ReLU())
        self.layers.extend([nn.Linear(128, math.prod(first)), nn.Unflatten(1, first)])
        for c_in, c_out in pairwise(widths):
            self.layers.extend(
                [nn.BatchNorm2d(c_in), nn.ReLU(), nn.ConvTranspose2d(c_in, c_out, 4, 2, 1)]
            )

    def forward(self, z: Tensor, c: Tensor) -> Tensor:
        return self.layers(torch.cat([z, c], dim=1)).tanh()  # (B, C, H, W)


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
        self.c, self.latent = c, s.latent

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        return self.G(z, self.c(x))

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        return self.E(y, self.c(x))

    def sample(self, x: Labels) -> Tensor:
        """From the prior: no image is encoded to make a sample."""
        return self.decode(torch.randn(len(x), self.latent, device=x.x1.device), x)


# ------------------------------------------------------------------------------------------------
# Stage II networks


class Head(nn.Module):
    """Tables 7, 8 and 10: an image and γ in, an image of the same size out."""

    def __init__(self, layout: Layout, table: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.layout, self.blocks, self.skips = layout, nn.ModuleList(), nn.ModuleList()
        for c_in, c_out in pairwise([layout.channels, *widths]):
            n_c = layout.n2 + layout.n1 if table == 10 else 0 if self.blocks else layout.n2
            layers: list[nn.Module] = [nn.Conv2d(c_in + n_c, c_out, 3, 1, 1)]
            if table != 8:
                layers += [nn.GroupNorm(8, c_out), nn.ReLU()]
            elif self.blocks:
                layers += [nn.ReLU(), nn.Conv2d(c_out, c_out, 3, 1, 1)]
            if table == 10:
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
        self.res = VAE(Head(layout, s.head, widths), Head(layout, s.head, widths[::-1]), s.lr_res)

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        """Eq. 4. Departure: G_res takes the backbone's image after its tanh, not before."""
        return self.res.G(self.mjr.decode(z, x), residual(self.m, x), x)

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        """Eq. 4: E_res turns a minority image into one that the frozen E_mjr can encode."""
        return self.mjr.encode(self.res.E(y, residual(self.m, x), x), x)

    def sample(self, x: Labels) -> Tensor:
        y_mjr, gamma = self.mjr.sample(x), residual(self.m, x)
        is_minority = gamma.any(dim=1)[:, None, None, None]  # where γ = 0, stage I stands alone
        return torch.where(is_minority, self.res.G(y_mjr, gamma, x), y_mjr)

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


def kl_divergence(mu: Tensor, log_var: Tensor) -> Tensor:
    """From N(μ, σ²) to the prior N(0, I), for each row."""
    return (mu.square() + log_var.exp() - 1 - log_var).sum(1) / 2


def elbo_terms(model: Backbone | ProReGen, batch: Split) -> tuple[Tensor, Tensor]:
    """Eq. 3's squared error and KL term, each summed over an image and averaged over the batch."""
    y = data.to_float(batch.images)
    mu, log_var = model.encode(y, batch).chunk(2, dim=1)
    z = mu + (log_var / 2).exp() * torch.randn_like(mu)  # so that the gradient reaches μ and σ
    error = (y - model.decode(z, batch)) / 2  # ours: β is set against pixels in [0, 1]
    return error.square().sum() / len(y), kl_divergence(mu, log_var).mean()


# ------------------------------------------------------------------------------------------------
# Training

Checkpoint = dict[str, Any]
FORMAT = 1  # of checkpoint.pt


@dataclass(frozen=True)
class Stage:
    name: str
    model: Backbone | ProReGen  # what the loss runs through
    learner: VAE  # the part of it that is not frozen
    draw: Callable[[], Split]  # the next batch
    steps: int

    def begin(self) -> list[Adam]:
        """Freeze all but the stage's own networks, and return their optimiser."""
        self.model.eval().requires_grad_(False)  # eval, or batch norm's statistics would move
        self.learner.train().requires_grad_(True)
        fused = not next(self.model.parameters()).is_meta  # a dry run on meta has no fused kernel
        return [Adam(self.learner.parameters(), betas=(0.9, 0.99), fused=fused)]

    def step(self, optimisers: list[Adam], i: int, s: Settings) -> dict[str, Tensor]:
        """Step i. It reads nothing back from the device, so a GPU never waits for it."""
        (optimiser,) = optimisers
        scale = min((i + 1) / 100, 1, 2 * (1 - i / self.steps))  # ours: warm up, hold, fall to 0
        optimiser.param_groups[0]["lr"] = self.learner.lr * scale
        error, kl = elbo_terms(self.model, self.draw())
        optimiser.zero_grad()
        (error + s.beta * kl).backward()  # Eq. 3 is printed as a max, but its terms are both costs
        optimiser.step()
        return {"error": error.detach(), "kl": kl.detach()}


def compile_networks(model: nn.Module) -> None:
    """In place, so that the weights keep their names. On a GPU, this mode records CUDA graphs."""
    for net in model.modules():
        if isinstance(net, Decoder | Encoder):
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
    parser = argparse.ArgumentParser(description="Train ProReGen-VAE, or sample from it.")
    add_arguments(parser)
    parser.add_argument("--variant", choices=("paper",), help="the VAE needs no plus")
    args = parser.parse_args(argv)
    if args.sample:
        sample({"proregen": ProReGen}, args)
    else:
        experiment(ProReGen, settings_from(args), args)


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes the run.")
