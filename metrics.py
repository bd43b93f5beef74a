"""Judge generated images: correctness, Fréchet distance (FID), density and coverage.

    python metrics.py RUN --features inception      # score a finished run again
    python metrics.py samples.npz --dataset cmnist  # score anyone's samples, or a folder of them

Majority and minority are scored apart, each against held-out real images of the same pairs.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import data
from data import Dataset, Layout, Split
from support import commands, devices, files, flags, oracles, runs, script, show, task
from support.devices import half_precision as half_precision  # "as" marks what the scripts use
from support.drawing import generate as generate
from support.errors import InputError, as_typed, own_command
from support.errors import exit_on_error as exit_on_error
from support.flags import Count as Count
from support.flags import Real as Real
from support.flags import Share as Share
from support.flags import Weight as Weight
from support.inception import inception_features, load_inception
from support.notebook import Run as Run
from support.settings import (
    BUILT_IN,
    Choice,
    Machine,
    choice_of,
    default_data_dir,
    settled,
    short_hash,
)
from support.settings import II as II
from support.settings import Guidance as Guidance
from support.settings import Levels as Levels
from support.settings import RunSettings as RunSettings
from support.settings import Samples as Samples
from support.settings import Sampling as Sampling
from support.show import MIN_JUDGED, Scores
from support.show import table as table

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

# ------------------------------------------------------------------------------------------------
# The oracle: the classifier that says what an image shows. No model ever learns from it.

DIGIT_SIZE = 28  # anything larger is taken for photos, which need a deeper oracle for longer


class Oracle(nn.Module):
    """Names both attributes. It meets each pair equally often, so neither gives away the other."""

    is_bundled = False

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        convs = [(32, 5, 2), (64, 3, 2), (128, 3, 2)]  # channels, kernel and stride: to 4 × 4
        if layout.size > DIGIT_SIZE:
            stride = layout.size // 32  # at 32 pixels it keeps them all, to tell noises apart
            first = (32, max(3, 2 * stride - 1), stride)  # a narrower kernel would skip pixels
            convs = [first, (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 2)]
        c_in = layout.channels
        for c_out, kernel, stride in convs:
            conv = nn.Conv2d(c_in, c_out, kernel, stride, padding=kernel // 2, bias=False)
            layers, c_in = [*layers, conv, nn.BatchNorm2d(c_out), nn.ReLU()], c_out
        self.features = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 16, 128), nn.ReLU())
        self.x1, self.x2 = nn.Linear(128, layout.n1), nn.Linear(128, layout.n2)

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(y)  # (B, 128)
        return self.x1(features), self.x2(features)


class SecondOracle(Oracle):
    """Another design, to show how far a score depends on its judge: it pools where the first
    strides, and averages its last map where the first reads every place of it."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.features = nn.Sequential()
        for c_in, c_out in pairwise([layout.channels, 16, 32, 64, 128]):
            conv = nn.Conv2d(c_in, c_out, 3, padding=1, bias=False)
            pool = nn.MaxPool2d(2, ceil_mode=True) if c_out < 128 else nn.AdaptiveAvgPool2d(1)
            self.features.extend([conv, nn.BatchNorm2d(c_out), nn.SiLU(), pool])
        self.features.append(nn.Flatten())


def oracle_steps(dataset: Dataset) -> int:
    steps = len(dataset.oracle_train) // 5 + 50  # about a dozen passes
    return min(steps, 6000 if dataset.layout.size > DIGIT_SIZE else 2000)


@torch.enable_grad()
def train_oracle(dataset: Dataset, device: torch.device, second: bool = False) -> dict[str, Tensor]:
    devices.seed(int(second), device)
    oracle = (SecondOracle if second else Oracle)(dataset.layout).to(device)
    train = dataset.oracle_train.to(device)
    steps, chance = oracle_steps(dataset), 1 / dataset.layout.counts(train)[train.x1, train.x2]
    is_even = bool(chance.min() == chance.max())
    optimiser = torch.optim.AdamW(oracle.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for _ in oracles.announced(steps):
        batch = train.draw(64) if is_even else train[chance.multinomial(64, replacement=True)]
        shifted = batch.images.roll(torch.randint(-2, 3, (2,)).tolist(), dims=(2, 3))
        logits1, logits2 = oracle(data.to_float(shifted))
        optimiser.zero_grad()
        (F.cross_entropy(logits1, batch.x1) + F.cross_entropy(logits2, batch.x2)).backward()
        optimiser.step()
        schedule.step()
    return oracle.cpu().state_dict()


def oracle_recipe(dataset: Dataset, second: bool = False) -> str:
    """A hash of how an oracle is made, so that a change to this file trains a new one."""
    design = SecondOracle if second else Oracle
    code = inspect.getsource(design.__init__), inspect.getsource(train_oracle)
    return f"{short_hash([*code, dataset.layout.n1, dataset.layout.n2])}-{oracle_steps(dataset)}"


def trained_oracle(
    dataset: Dataset, data_dir: Path, device: torch.device, second: bool = False
) -> dict[str, Tensor]:
    """Its weights, which are trained once and then cached."""
    name, train = "second-oracle" if second else "oracle", dataset.oracle_train
    path = data_dir / "cache" / f"{name}-{oracle_recipe(dataset, second)}"
    sources = [train.images, train.x1, train.x2]
    return files.cached(path, sources, lambda: train_oracle(dataset, device, second))


def load_oracle(
    dataset: Dataset, data_dir: Path, device: torch.device, second: bool = False
) -> Oracle:
    """The bundled one, if this set has one. Any other is trained on this machine."""
    oracle = (SecondOracle if second else Oracle)(dataset.layout)
    oracle.is_bundled = oracles.load_bundled(oracle, dataset, oracle_recipe(dataset, second))
    if not oracle.is_bundled:
        oracle.load_state_dict(trained_oracle(dataset, data_dir, device, second))
    return oracle.to(device).eval()


# ------------------------------------------------------------------------------------------------
# Statistics, to float64's accuracy, on the CPU

K = 5  # neighbours, for density, coverage and memorisation
BLOCK = 1024  # vectors, whose distances to all others are worked out at once


def frechet_distance(real: Tensor, fake: Tensor) -> float:
    """|μ1 - μ2|² + tr Σ1 + tr Σ2 - 2 tr √(Σ1 Σ2), for (N, D) and (M, D) features.

    With each Σ written as RᵀR, the last trace is the sum of the singular values of R1 R2ᵀ. That
    needs no matrix square root, so it also holds with fewer samples than dimensions.
    """
    if min(len(real), len(fake)) < 2:
        raise ValueError("a covariance needs at least two vectors on each side")

    def mean_and_factor(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.cpu().double()
        mu = x.mean(0)
        x = (x - mu) / math.sqrt(len(x) - 1)
        if len(x) > x.shape[1]:  # quicker, but only if Σ has full rank. NumPy sees its symmetry.
            sigma = torch.from_numpy(x.numpy().T @ x.numpy())
            R, failed = torch.linalg.cholesky_ex(sigma, upper=True)
            if not failed:
                return mu, R
        return mu, torch.linalg.qr(x, mode="r").R  # (min(N, D), D)

    (mu1, R1), (mu2, R2) = mean_and_factor(real), mean_and_factor(fake)
    traces = R1.square().sum() + R2.square().sum() - 2 * torch.linalg.svdvals(R1 @ R2.T).sum()
    return float(((mu1 - mu2).square().sum() + traces).clamp(min=0))


def density_coverage(real: Tensor, fake: Tensor, k: int = K) -> tuple[float, float]:
    """Naeem et al. (2020). Each real vector has a ball that reaches its k-th real neighbour.

    Density is the number of balls that a fake lies strictly inside, on average, over k; real data
    gives about 1. Coverage is the share of balls that hold a fake.
    """
    if not 0 < k < len(real) or len(fake) == 0:
        raise ValueError(f"k = {k} must be positive, with more than k real vectors and one fake")
    centre = real.cpu().double().mean(0)  # |a|² + |b|² - 2ab loses its digits far from the origin
    real, fake = real.cpu().double() - centre, fake.cpu().double() - centre
    real2, fake2 = real.square().sum(1), fake.square().sum(1)
    inside = []  # how many fakes each ball holds
    for a, a2 in zip(real.split(BLOCK), real2[:, None].split(BLOCK), strict=True):
        to_real = (a2 + real2).addmm_(a, real.T, alpha=-2)  # (BLOCK, N) squared distances
        radius = to_real.topk(k + 1, largest=False).values[:, k:]  # the nearest is itself
        radius = radius - 1e-12 * (radius + a2)  # rounding must not carry a tie inside the ball
        inside.append(((a2 + fake2).addmm_(a, fake.T, alpha=-2) < radius).sum(1))
    counts = torch.cat(inside)
    return int(counts.sum()) / (k * len(fake)), int((counts > 0).sum()) / len(real)


def memorisation(images: Tensor, train: Tensor) -> float | None:
    """The share of uint8 images that are near copies of one in `train`.

    A near copy is at most half as far from its nearest training image as from its fifth nearest.
    An image of the same kind as the training set's is about equally far from both.
    """
    if len(images) == 0 or len(train) < K:
        return None

    def pixels(block: Tensor) -> Tensor:  # at 14 × 14, so that blur does not hide a copy
        return F.adaptive_avg_pool2d(block.cpu().float(), 14).flatten(1)

    y, nearest = pixels(images), torch.empty(len(images), 0)
    for block in map(pixels, train.split(2048)):
        rows = torch.cdist(y, block).topk(min(K, len(block)), largest=False).indices
        exact = (y[:, None] - block[rows]).norm(dim=2)  # cdist is quick, but rounds near zero
        nearest = torch.cat([nearest, exact], dim=1).topk(K, largest=False).values  # (N, K)
    return float((nearest[:, 0] <= nearest[:, -1] / 2).double().mean())


def wilson_interval(p: float, n: float, z: float = 1.96) -> list[float]:
    """The 95% interval of a share p of n trials. Unlike p ± 2 σ, it holds near 0 and 1."""
    centre, half = p + z**2 / (2 * n), z * math.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
    return [min(max((centre + sign * half) / (1 + z**2 / n), 0.0), 1.0) for sign in (-1, 1)]


# ------------------------------------------------------------------------------------------------
# The judge: majority and minority apart, each beside what real images score

MAX_COMPARED = 1800  # images a side, except in the paper preset


class Judge:
    """Scores labelled images against one dataset. Made before training, to fail before it too."""

    def __init__(
        self,
        dataset: Dataset,
        data_dir: Path,
        device: torch.device,
        features: str = "oracle",
        preset: str = "small",
    ) -> None:
        self.dataset, self.layout = dataset, dataset.layout
        self.data_dir, self.device = data_dir, device
        is_even = len(self.layout.counts(dataset.held_out).unique()) == 1
        self.features, self.compare_all = features, preset == "paper" and is_even
        self.inception = load_inception(data_dir).to(device) if features == "inception" else None
        self.oracle = load_oracle(dataset, data_dir, device)
        self.worst = self.worst_pair()
        print(show.describe_oracle(self.worst), flush=True)

    @torch.no_grad()
    def oracle_features(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)  # however they were stored
        batches = (data.to_float(batch.to(self.device)) for batch in images.split(250))
        return torch.cat([self.oracle.features(y) for y in batches])

    def embed(self, images: Tensor, keep: bool = False) -> Tensor:
        """`keep` is for real images, whose slow Inception features every later run needs too."""
        if (net := self.inception) is None:
            return self.oracle_features(images)
        if not keep:
            return inception_features(net, images, self.device)
        path = self.data_dir / "cache" / "inception"
        return files.cached(path, [images], lambda: inception_features(net, images, self.device))

    @torch.no_grad()
    def correctness(self, split: Split) -> Scores:
        """The share of images in which the oracle finds what was asked for, averaged over pairs."""
        features = self.oracle_features(split.images)
        right1 = self.oracle.x1(features).argmax(1).cpu() == split.x1
        right2 = self.oracle.x2(features).argmax(1).cpu() == split.x2
        weight = 1 / self.layout.counts(split)[split.x1, split.x2].double()
        scores: Scores = {
            f"{prefix}correctness": float((weight * right).sum() / weight.sum())
            for prefix, right in (("", right1 & right2), ("x1_", right1), ("x2_", right2))
        }
        n = float(weight.sum() ** 2 / weight.square().sum())  # uneven pairs count as fewer images
        interval = wilson_interval(scores["correctness"], n) if len(split) else None
        return scores | {"interval": interval, "n_judged": len(split)}

    def worst_pair(self) -> Scores:
        """The pair whose held-out images the oracle names worst, of those that have enough."""
        held_out, counts = self.dataset.held_out, self.layout.counts(self.dataset.held_out)
        pairs = [
            self.correctness(held_out[(held_out.x1 == x1) & (held_out.x2 == x2)])
            | {"pair": self.layout.name(x1, x2)}
            for x1, x2 in (counts >= MIN_JUDGED).nonzero().tolist()
        ]
        worst = min(pairs, key=lambda pair: pair["correctness"], default={"correctness": None})
        return worst | {"pairs_not_measured": counts.numel() - len(pairs)}

    def first(self, split: Split, counts: Tensor) -> Split:
        """Up to counts[x1, x2] images of each pair."""
        return split[self.layout.turn(split) < counts[split.x1, split.x2]]

    def distances(self, real: Split, fake: Split, keep: bool = False) -> Scores:
        frechet = density = coverage = None  # not measured
        if min(len(real), len(fake)) > K:
            features = self.embed(real.images, keep=True), self.embed(fake.images, keep)
            frechet = frechet_distance(*features)
            density, coverage = density_coverage(*features)
        scores = {"frechet": frechet, "coverage": coverage, "density": density}
        return scores | {"n_generated": len(fake), "n_real": len(real)}

    def copied(self, split: Split) -> Scores:
        """Equally many of each pair, since the search through the training set is slow."""
        rows = self.layout.turn(split).argsort(stable=True)[:MAX_COMPARED]
        return {"memorisation": memorisation(split.images[rows], self.dataset.train.images)}

    def score_group(self, samples: Split) -> Scores | None:
        if len(samples) == 0:
            return None
        counts, held_out = self.layout.counts(samples), self.dataset.held_out
        real = held_out[counts[held_out.x1, held_out.x2] > 0]  # of the same pairs
        reference = real
        if not self.compare_all:  # coverage depends on the counts, so make them equal
            per_pair = max(1, MAX_COMPARED // int(counts.count_nonzero()))
            counts = counts.minimum(self.layout.counts(real)).clamp(max=per_pair)
            reference = self.first(real, counts)
        scores = self.correctness(samples) | self.distances(reference, self.first(samples, counts))
        # What a perfect generator would score: as many other real images in the samples' place.
        perfect = self.first(self.dataset.oracle_train, counts)
        if len(perfect) < scores["n_generated"]:  # fewer would score less, and flatter the samples
            perfect = perfect[:0]
        scores["real"] = self.correctness(real) | self.distances(reference, perfect, keep=True)
        if not self.layout.is_majority(samples).any():
            scores |= self.copied(samples)
            scores["real"] |= self.copied(real)
        if len(real) < MIN_JUDGED:
            scores["real"] |= dict.fromkeys((*show.CORRECTNESS, "interval", "memorisation"))
        # The oracle cannot vouch for a group's samples if it cannot name the real ones.
        of_real = scores["real"]["correctness"]
        return scores | {"oracle_too_weak": of_real is None or of_real < show.TRUSTED}

    def score(self, samples: Split) -> Scores:
        is_empty = self.layout.counts(self.dataset.train) == 0
        majority, unseen = self.layout.is_majority(samples), is_empty[samples.x1, samples.x2]
        return {
            "features": self.features,
            "source": self.layout.source,
            "oracle": oracles.name_of(self.oracle),
            "oracle_worst": self.worst,
            "majority": self.score_group(samples[majority]),
            "minority": self.score_group(samples[~majority & ~unseen]),
        } | ({"unseen": self.score_group(samples[unseen])} if is_empty.any() else {})

    @torch.no_grad()
    def accuracy(self, classify: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Scores:
        """How well a model's own classifiers name each attribute of held-out real images."""
        held_out = self.dataset.held_out
        is_majority = self.layout.is_majority(held_out)
        scores: Scores = {}
        for group, real in (
            ("majority", held_out[is_majority]),
            ("minority", held_out[~is_majority]),
        ):
            scores[group] = {"x1": None, "x2": None, "n_judged": len(real)}
            if len(real) >= MIN_JUDGED:
                logits = [
                    classify(data.to_float(y.to(self.device))) for y in real.images.split(250)
                ]
                for name, parts in zip(("x1", "x2"), zip(*logits, strict=True), strict=True):
                    right = torch.cat(parts).argmax(1).cpu() == getattr(real, name)
                    scores[group][name] = float(right.double().mean())
        return scores


# ------------------------------------------------------------------------------------------------
# A model's scores and its picture, by a plain call


def score(
    model: Any, dataset: Dataset, samples: int = 2000, data_dir: Path | None = None
) -> Scores:
    """What a run's results.json has, for any module with a `sample(labels)`."""
    devices.require_usual_modes()
    layout, device = dataset.layout, next(model.parameters()).device
    judge = Judge(dataset, Path(data_dir or default_data_dir()), device)
    labels = layout.every_pair(math.ceil(samples / (layout.n1 * layout.n2)))
    with devices.evaluating(model):
        return judge.score(generate(model.sample, labels, 0, device))


def picture(model: Any, dataset: Dataset, seed: int = 0) -> Image.Image:
    """A sample of every pair, as in a run's grid.png."""
    with devices.evaluating(model):
        return TASK.picture(model, dataset, seed, next(model.parameters()).device)


# ------------------------------------------------------------------------------------------------
# What a script's command is handed

FEW_IMAGES = 150  # with a smaller minority, a run of the paper's method names ProReGen+


def load(*arguments: Any) -> Dataset:
    return data.load(*arguments)  # looked up at each call, so that a notebook can replace it


class Task(task.Task):
    def dataset(self, s: Any, data_dir: Path, run: Path | None) -> Dataset:
        dataset = super().dataset(s, data_dir, run)
        n = int((~dataset.layout.is_majority(dataset.train)).sum())
        if s.method in ("proregen", "published") and s.model != "edit" and n < FEW_IMAGES:
            plus = as_typed("beyond.plus", "--model", s.model)
            print(f"note: the minority has only {n} images. ProReGen+ needs fewer: {plus}")
        return dataset


TASK = Task(load, Layout, Judge)


@dataclass(frozen=True)
class Script(script.Script):
    """Script(preset, model's class, train) is a command, with flags, a folder and scores."""

    task: Any = TASK


# ------------------------------------------------------------------------------------------------
# Command line


@dataclass(frozen=True)
class Scoring(Machine):
    features: Literal["oracle", "inception"] | None = None  # default: the run's, or the preset's
    equal_counts: bool = False  # compare as few images as the small preset does
    out: Path | None = None  # a new JSON file (default for a run: RUN/results-FEATURES.json)


def main(argv: list[str] | None = None) -> None:
    parser = flags.parser_for(__doc__, Scoring, Choice)
    parser.add_argument("source", help="a run, a labelled folder, or an .npz of images, x1 and x2")
    values = vars(parser.parse_args(argv))
    path = source = Path(values.pop("source")).expanduser()
    how, given = flags.checked(values, Scoring, Choice)
    options = Scoring(**how)
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a folder or an .npz file.")
    if options.out and (options.out.exists() or not options.out.parent.is_dir()):
        raise InputError(f"--out {options.out} must name a new file in a folder that exists.")

    if is_run := runs.has_run(source) or (source / "results.json").exists():  # it knows its data
        path, results = source / "samples.npz", runs.load_results(source)
        choice = choice_of(results["settings"])
        commands.require_agreement(source, asdict(choice), given)
        dataset = TASK.dataset_of(source, results, options.data_dir)
    else:
        choice = settled(replace(Choice(), **given))
        results = {"features": "inception" if choice.preset == "paper" else "oracle"}
        dataset = data.load(choice, options.data_dir)
    features, device = options.features or results["features"], devices.device_named(options.device)
    samples = data.load_samples(path, dataset.layout, is_run or choice.dataset in BUILT_IN)
    counts_of = "small" if options.equal_counts else choice.preset
    results |= Judge(dataset, options.data_dir, device, features, counts_of).score(samples)
    print(show.table(results))
    if options.out or is_run:
        out = options.out or source / f"results-{features}.json"
        runs.save_results(
            out, results | {"scored": script.provenance(device, own_command("metrics", argv))}
        )
        print(f"Wrote {out}")


if __name__ == "__main__":
    exit_on_error(main)
