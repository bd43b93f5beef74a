"""Judge generated images: correctness, Fréchet distance (FID), density and coverage.

    python metrics.py RUN --features inception      # score a finished run again
    python metrics.py samples.npz --dataset cmnist  # score anyone's samples, or a folder of them

Majority and minority are scored apart, each against held-out real images of the same pairs. The
file ends with Run, which records a training and scores it, and Script, which reads a command.
"""

import inspect
import math
import platform
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial, reduce
from itertools import pairwise, product
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import data
from data import Dataset, Labels, Layout, Split
from support import code_hash, devices, files, flags, runs, show
from support.capture import captured
from support.devices import half_precision as half_precision  # "as" marks what the scripts use
from support.errors import InputError, as_typed, from_beyond, own_command
from support.errors import exit_on_error as exit_on_error
from support.flags import Count as Count
from support.flags import Real as Real
from support.flags import Share as Share
from support.flags import Weight as Weight
from support.inception import inception_features, load_inception
from support.notebook import SECOND_SCORINGS, Notebook
from support.settings import BUILT_IN, Choice, Machine, Options, choice_of, settled
from support.settings import II as II
from support.settings import Guidance as Guidance
from support.settings import Levels as Levels
from support.settings import RunSettings as RunSettings
from support.settings import Samples as Samples
from support.settings import Sampling as Sampling
from support.show import MIN_JUDGED, Scores

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

# ------------------------------------------------------------------------------------------------
# The oracle: the classifier that says what an image shows. No model ever learns from it.

DIGIT_SIZE = 28  # anything larger is taken for photos, which need a deeper oracle for longer


class Oracle(nn.Module):
    """Names both attributes. It meets each pair equally often, so neither gives away the other."""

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


def train_oracle(dataset: Dataset, device: torch.device, second: bool = False) -> dict[str, Tensor]:
    print("Training the oracle, once for this dataset", flush=True)
    devices.seed(int(second), device)
    oracle = (SecondOracle if second else Oracle)(dataset.layout).to(device)
    train = dataset.oracle_train.to(device)
    steps, chance = oracle_steps(dataset), 1 / dataset.layout.counts(train)[train.x1, train.x2]
    is_even = bool(chance.min() == chance.max())
    optimiser = torch.optim.AdamW(oracle.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for i in range(1, steps + 1):
        batch = train.draw(64) if is_even else train[chance.multinomial(64, replacement=True)]
        shifted = batch.images.roll(torch.randint(-2, 3, (2,)).tolist(), dims=(2, 3))
        logits1, logits2 = oracle(data.to_float(shifted))
        optimiser.zero_grad()
        (F.cross_entropy(logits1, batch.x1) + F.cross_entropy(logits2, batch.x2)).backward()
        optimiser.step()
        schedule.step()
        if i % 250 == 0 or i == steps:
            print(f"oracle {i}/{steps}", flush=True)
    return oracle.cpu().state_dict()


def load_oracle(
    dataset: Dataset, data_dir: Path, device: torch.device, second: bool = False
) -> Oracle:
    train, oracle = dataset.oracle_train, (SecondOracle if second else Oracle)(dataset.layout)
    name = "second-oracle" if second else "oracle"
    code = code_hash.of_definitions(Oracle, type(oracle), train_oracle)  # a change retrains it
    path = data_dir / "cache" / f"{name}-{code}-{oracle_steps(dataset)}"
    sources = [train.images, train.x1, train.x2]
    oracle.load_state_dict(
        files.cached(path, sources, lambda: train_oracle(dataset, device, second))
    )
    return oracle.to(device).eval()


# ------------------------------------------------------------------------------------------------
# Statistics, to float64's accuracy, on the CPU

K = 5  # neighbours, for density, coverage and memorisation
BLOCK = 1024  # vectors, whose distances to another block are worked out at once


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
    # Distances come from |a|² + |b|² - 2ab, which loses its digits far from the origin.
    blocks, centre = real.cpu().split(BLOCK), real.cpu().float().mean(0).double()

    def centred(block: Tensor) -> tuple[Tensor, Tensor]:  # and its squared lengths
        x = block.cpu().double() - centre  # in that order: MPS has no float64
        return x, torch.linalg.vector_norm(x, dim=1).square()

    def squared_distances(a: Tensor, a2: Tensor, b: Tensor, b2: Tensor) -> Tensor:
        return (a2[:, None] + b2).addmm_(a, b.T, alpha=-2)  # (A, B): no N × M matrix is ever held

    def count_inside(a: Tensor, a2: Tensor, r2: Tensor, b: Tensor, b2: Tensor) -> Tensor:
        """float32 is twice as fast. Only a row that its rounding could change is done again."""
        gap = squared_distances(a.float(), a2.float(), b.float(), b2.float()) - r2
        rounding = torch.finfo(torch.float32).eps * (a.shape[1] + 8) * (a2 + b2.max())
        again = ~(gap.abs().amin(1) > rounding)
        gap[again] = squared_distances(a[again], a2[again], b, b2) - r2[again]
        return (gap < 0).sum(1)

    nearest = [torch.full((len(block), k + 1), math.inf) for block in blocks]  # itself, and k more
    inside = []  # fakes in each ball
    for i, block in enumerate(blocks):
        a, a2 = centred(block)
        for j in range(i, len(blocks)):  # distance is symmetric, so each product serves both blocks
            d2 = squared_distances(a, a2, *centred(blocks[j]))
            for n, d in {i: d2, j: d2.T}.items():
                nearest[n] = torch.cat([nearest[n], d], dim=1).topk(k + 1, largest=False).values
        r2 = nearest[i][:, k:]
        r2 = r2 - 1e-12 * (r2 + a2[:, None])  # rounding must not carry a tie inside the ball
        hits = (count_inside(a, a2, r2, *centred(b)) for b in fake.split(BLOCK))
        inside.append(reduce(torch.add, hits))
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
        return F.adaptive_avg_pool2d(block.cpu().float(), 14).flatten(1).double()

    y, nearest = pixels(images), torch.empty(len(images), 0)
    for block in train.split(1024):
        distances = torch.cat([nearest, torch.cdist(y, pixels(block))], dim=1)
        nearest = distances.topk(K, largest=False).values  # (N, K)
    return float((nearest[:, 0] <= nearest[:, -1] / 2 + 0.01).double().mean())  # 0.01: rounding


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
        return split[data.rank_within(self.layout.pair(split)) < counts[split.x1, split.x2]]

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
        rows = data.rank_within(self.layout.pair(split)).argsort(stable=True)[:MAX_COMPARED]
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
            "oracle_worst": self.worst,
            "majority": self.score_group(samples[majority]),
            "minority": self.score_group(samples[~majority & ~unseen]),
        } | ({"unseen": self.score_group(samples[unseen])} if is_empty.any() else {})


@torch.no_grad()
def accuracy(classify: Callable[[Tensor], tuple[Tensor, Tensor]], judge: Judge) -> Scores:
    """How well a model's own classifiers name each attribute of held-out real images."""
    held_out = judge.dataset.held_out
    is_majority = judge.layout.is_majority(held_out)
    scores: Scores = {}
    for group, real in ("majority", held_out[is_majority]), ("minority", held_out[~is_majority]):
        scores[group] = {"x1": None, "x2": None, "n_judged": len(real)}
        if len(real) >= MIN_JUDGED:
            logits = [classify(data.to_float(y.to(judge.device))) for y in real.images.split(250)]
            for name, parts in zip(("x1", "x2"), zip(*logits, strict=True), strict=True):
                right = torch.cat(parts).argmax(1).cpu() == getattr(real, name)
                scores[group][name] = float(right.double().mean())
    return scores


# ------------------------------------------------------------------------------------------------
# Drawing from a model

Sampler = Callable[[Labels], Tensor]  # labels to images (N, C, H, W) in [-1, 1], from torch's RNG


@torch.no_grad()
def generate(sampler: Sampler, labels: Labels, seed: int, device: torch.device) -> Split:
    """Samples become uint8 here, so what is scored is what is saved."""
    devices.seed(seed, device)
    images = []
    for start in range(0, len(labels), 250):
        y = sampler(labels[start : start + 250].to(device))
        if not y.isfinite().all():
            raise InputError("the model draws non-finite pixels. Train again with another --seed.")
        images.append(data.to_uint8(y).cpu())
    return Split(labels.x1, labels.x2, labels.extra, torch.cat(images))


def as_one_graph(sampler: Sampler, device: torch.device) -> Sampler:
    replay = captured(lambda x: {"y": sampler(x)}, device)
    return lambda x: replay(x)["y"]


def draw_grid(sampler: Sampler, dataset: Dataset, seed: int, device: torch.device) -> Any:
    """A row for each x1 and a column for each x2. With few pairs, each has a row of its own."""
    layout, labels = dataset.layout, data.every_pair(dataset.layout, 1)
    if len(labels) > 9:  # the columns share a seed, so a row shares its noise
        columns = [labels[labels.x2 == x2] for x2 in range(layout.n2)]
        cells = torch.stack([generate(sampler, x, seed, device).images for x in columns], dim=1)
        title = "Rows: {}. Columns: {}.".format(*show.legible(layout.attributes))
        return show.labelled(cells, layout.words(0), layout.words(1), title)
    drawn = generate(sampler, data.every_pair(layout, 7), seed, device).images
    drawn = drawn.unflatten(0, (len(labels), 7))
    real, pair = torch.full_like(drawn[:, :3], 255), layout.pair(dataset.train)
    rows = (turn := data.rank_within(pair)) < 3  # white where a pair has fewer
    real[pair[rows], turn[rows]] = dataset.train.images[rows]
    names = [f"({x1}, {x2})" for x1, x2 in product(layout.words(0), layout.words(1))]
    title = "Rows: ({}, {}).".format(*show.legible(layout.attributes))
    return show.labelled(torch.cat([drawn, real], 1), names, ["drawn"] * 7 + ["real"] * 3, title)


# ------------------------------------------------------------------------------------------------
# A run: recorded as it trains, and then scored

PICTURE_SHARE = 0.02  # of the training time, at most, goes into refreshing grid.png
FEW_IMAGES = 150  # with a smaller minority, a run names ProReGen+
PART = 2500  # samples, after which they are saved, so that a stopped run need not draw them again


def provenance(device: torch.device, command: str) -> Scores:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions["torchvision"] = torchvision.__version__
    return {"command": command, "versions": versions, "hardware": devices.hardware(device)}


def dataset_of(run: Path, record: runs.Record, data_dir: Path) -> Dataset:
    """The set that a finished run was trained on."""
    runs.require_discrete(record["settings"])
    dataset = data.load(choice_of(record["settings"]), data_dir)
    if record.get("source", dataset.layout.source) != dataset.layout.source:
        raise InputError(f"the images or labels have changed since {run}. Restore them.")
    return dataset


def verdict() -> ModuleType:
    """It is imported here, so that a run on a built-in set never loads it."""
    return from_beyond("verdict", "the verdict on a run's images")


def scoring_code() -> str:
    """Once this hash changes, a finished run's command scores it again."""
    return code_hash.of_files(Judge, inception_features)


class Run(Notebook):
    """A training loop counts its steps with run.steps, and hands its losses to run.log."""

    model: Any  # all that is asked of it is model.sample(labels)
    judge: Judge

    def __init__(
        self, command: runs.Command, dataset: Dataset, model: nn.Module, typed: str
    ) -> None:
        self.s, self.options, self.dataset = command.settings, command.options, dataset
        state = runs.new_state(asdict(dataset.layout), command)
        if Layout(**state["layout"]) != dataset.layout:
            since = self.options.stage1 or command.folder
            raise InputError(f"the images or labels have changed since {since}. Restore them.")
        capture = next(model.parameters()).is_cuda and self.options.compile is not False
        super().__init__(command.folder, state, model, capture)
        self.typed, self.next_picture = typed, 0.0

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for a while. Afterwards what was frozen is still frozen."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with torch.compiler.set_stance("force_eager"):  # other batch sizes are not worth compiling
            yield
        for module, mode in modes.items():
            module.training = mode

    def save(self) -> None:
        super().save()
        if self.state["log"] and (began := time.perf_counter()) >= self.next_picture:
            self.save_grid()
            self.next_picture = began + (time.perf_counter() - began) / PICTURE_SHARE

    def save_grid(self) -> None:
        with self.evaluating():
            grid = draw_grid(self.model.sample, self.dataset, self.s.seed, self.device)
        try:
            files.save_picture(self.folder / "grid.png", grid)
        except OSError as error:  # as when a viewer on Windows holds it open
            print(f"warning: {error}", file=sys.stderr)

    def draw(self) -> Split:
        """Equally many samples of every pair, rounded up."""
        layout, sampler = self.dataset.layout, self.model.sample
        sampler = as_one_graph(sampler, self.device) if self.capture else sampler
        labels = data.every_pair(layout, math.ceil(self.s.samples / (layout.n1 * layout.n2)))

        def images_from(start: int) -> Tensor:
            print(f"Drawing samples: {start:,} of {len(labels):,} done", flush=True)
            part, seed = labels[start : start + PART], hash((self.s.seed, start))
            return generate(sampler, part, seed, self.device).images

        with self.evaluating():
            parts = [
                files.remembered(self.folder / f".drawn-{start}.pt", partial(images_from, start))
                for start in range(0, len(labels), PART)
            ]
        return Split(**vars(labels), images=torch.cat(parts))

    def score(self, samples: Split | None = None, to_learn_from: Split | None = None) -> None:
        """Write samples.npz, grid.png and, last, the results.json that marks it as finished."""
        samples = self.draw() if samples is None else samples
        self.claim()
        self.drop(SECOND_SCORINGS)  # any that exist were made by other code
        data.save_npz(self.folder / "samples.npz", samples)
        self.save_grid()
        record = {"settings": asdict(self.s), **provenance(self.device, self.typed)}
        record |= {key: self.state.get(key) for key in ("code", "stage1_code")}
        record["scoring_code"] = scoring_code()
        record |= self.state.get("as_stored", {})  # an older run's scores are its own format's
        if self.s.dataset not in BUILT_IN:  # its oracle is as biased as it is
            extra = samples if to_learn_from is None else to_learn_from
            tried = verdict().try_downstream(
                self.dataset, extra, self.s.seed, self.device, self.options.data_dir
            )
            runs.save_results(self.folder / "downstream.json", record | tried)
        record |= {"seconds": round(self.state["seconds"], 1), "drawn": len(samples)}
        if hasattr(self.model, "classify"):  # a causal baseline
            record["classifiers"] = accuracy(self.model.classify, self.judge)
        runs.save_results(self.folder / "results.json", record | self.judge.score(samples))
        self.drop([".drawn-*"])


# ------------------------------------------------------------------------------------------------
# From a command to a run, or to a folder of samples


def wanted(command: runs.Command, layout: Layout, only_rare: bool = False) -> Labels:
    """What --x1, --x2, --samples and --balance ask for together."""
    x1, x2, n = command.options.x1, command.options.x2, command.given.get("samples")
    if not command.options.balance:
        return data.request(layout, x1, x2, n or 100, only_rare)
    if (x1, x2, n) != (None, None, None):
        raise InputError("--balance chooses the pairs and counts. Drop --x1, --x2 and --samples.")
    print(verdict().recorded(command.folder))
    verdict().refuse_harm(command.folder, command.options.anyway)
    labels = data.balance(layout)
    if only_rare and len(labels := labels[~layout.is_majority(labels)]) == 0:
        raise InputError("no rare pair lacks images, and the editor makes no others.")
    return labels


def write_samples(command: runs.Command, model: Any, device: torch.device) -> None:
    layout, options = Layout(**command.start["layout"]), command.options
    labels, out = wanted(command, layout), files.samples_folder(options.out)
    is_captured = device.type == "cuda" and options.compile is not False
    sampler = as_one_graph(model.sample, device) if is_captured else model.sample
    images = generate(sampler, labels, command.given.get("seed", 0), device).images
    pictures = map(show.to_picture, images)
    files.write_folder(out, zip(pictures, data.cells_of(labels, layout), strict=True))


@dataclass(frozen=True)
class Script:
    """A script's presets, its model and its training, as a command."""

    preset: runs.Preset
    make: Callable[[Layout, Any], nn.Module]
    train: Callable[[Any, Split, Any, Run], None]
    uses: tuple[ModuleType, ...] = ()  # other scripts, whose code is part of this one's
    unused: Collection[str] = ()  # settings that would change nothing
    has_stage_two: bool = True
    options: type = Options
    score: Callable[[Run], None] = Run.score
    write_samples: Callable[[runs.Command, Any, torch.device], None] = write_samples

    def main(self, argv: list[str] | None = None) -> Path:
        about = inspect.getdoc(inspect.getmodule(self.train)) or ""
        parser = flags.parser_for(about, self.options, type(self.preset("small", "cmnist")))
        words = sys.argv[1:] if argv is None else argv
        if self.successor(vars(parser.parse_known_args(words)[0])):  # which has flags of its own
            return from_beyond("plus", "a run of ProReGen+").main(words)
        return self.execute(vars(parser.parse_args(words)), words)

    def successor(self, values: flags.Values) -> "Script | None":
        """Before format 5 the scripts held ProReGen+, so they hand a run of that on to it."""
        usual, named = self.preset("small", "cmnist"), values.get("sample") or values.get("out")
        run = runs.located(Path(named).expanduser()) if named else None
        if usual.method != "proregen" or not run or not runs.has_run(run):
            return None
        stored = runs.load_checkpoint(run)["settings"]
        if (stored["method"], stored["model"]) != ("plus", usual.model):
            return None
        return from_beyond("plus", "a run of ProReGen+").script("plus", usual.model)

    def code(self) -> str:
        return code_hash.of_files(self.train, *self.uses, data)

    def read(self, values: flags.Values) -> runs.Command:
        usual = self.preset("small", "cmnist")
        options, given = flags.checked(values, self.options, type(usual))
        unused = {*self.unused, *(() if usual.method == "reweight" else ["evenness"])}
        if idle := sorted(unused & given.keys()):
            raise InputError(f"{', '.join(idle)} would change nothing in {usual.method}.")
        options = self.options(**options)
        return runs.command_for(self.preset, given, options, self.code(), self.has_stage_two)

    def model(self, layout: Layout, s: Any, state: runs.Record, device: torch.device) -> Any:
        """With the stored weights, all of which must fit and none of which may be missing."""
        devices.seed(s.seed, device)
        if "as_stored" in state:  # in an earlier format
            model, state = runs.older().network(state, self.make)
        else:
            model = self.make(layout, s)
        devices.place(model, device)
        runs.load_weights(model, state)
        return model

    def execute(self, values: flags.Values, words: list[str]) -> Path:
        """Train, resume or sample. `words` are the flags as they were typed, for the record."""
        if successor := self.successor(values):
            return successor.execute(values, words)
        command = self.read(values)
        s, options, state, folder = command.settings, command.options, command.start, command.folder
        if options.where:
            print(folder)
            return folder
        device = devices.device_named(options.device)
        if options.compile and device.type == "mps":
            raise InputError("--compile is for CUDA and the CPU. Leave it out on MPS.")
        if options.sample:
            model = self.model(Layout(**state["layout"]), s, state, device).eval()
            self.write_samples(command, model, device)
            return folder

        dataset = data.load(s, options.data_dir)
        is_drawn_on = s.dataset in BUILT_IN and s.dataset != "celeba"  # so no label can be wrong
        for text in data.warnings_of_gaps(dataset) if is_drawn_on else [data.describe(dataset)]:
            print(text, flush=True)
        if dataset.layout.is_majority(dataset.train).all():
            raise InputError(f"{s.dataset} has no minority image to learn from. Add some.")
        is_paper = s.method in ("proregen", "published") and s.model != "edit"
        if is_paper and (n := int((~dataset.layout.is_majority(dataset.train)).sum())) < FEW_IMAGES:
            plus = as_typed("beyond.plus", "--model", s.model)
            print(f"note: the minority has only {n} images. ProReGen+ needs fewer: {plus}")
        model = self.model(dataset.layout, s, state, device)
        run = Run(command, dataset, model, runs.typed(self.train, asdict(s), words))
        if not (runs.has_run(folder) and runs.is_finished(folder, run.state, scoring_code())):
            run.judge = Judge(dataset, options.data_dir, device, s.features, s.preset)
            if options.compile and device.type == "cpu":
                devices.compile_networks(model)
            with run.own_folder(), devices.at_full_speed(device):
                print(f"Training {folder} on {device} from step {run.state['step']}", flush=True)
                if "as_stored" not in state:  # such a run is trained, and lacks only its scores
                    self.train(model, dataset.train, s, run)
                self.score(run)
        print(f"{folder} is finished\n{show.table(runs.load_results(folder))}")
        if (folder / "downstream.json").exists():
            print(verdict().recorded(folder))
        return folder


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
        runs.require_agreement(source, asdict(choice), given)
        dataset = dataset_of(source, results, options.data_dir)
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
            out, results | {"scored": provenance(device, own_command("metrics", argv))}
        )
        print(f"Wrote {out}")


if __name__ == "__main__":
    exit_on_error(main)
