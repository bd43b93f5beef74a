"""Judge generated images: correctness, Fréchet distance (FID), density and coverage.

    python metrics.py RUN --features inception      # score a finished run again
    python metrics.py samples.npz --dataset cmnist  # score anyone's samples

Majority and minority are scored apart, each against held-out real images of the same pairs.
"""

import argparse
import hashlib
import json
import math
import platform
import shlex
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from filelock import FileLock
from torch import Tensor, nn
from torchvision.models.inception import BasicConv2d
from torchvision.utils import make_grid

import data
from data import Dataset, InputError, Labels, Layout, Split
from imagesets.base import rank_within

Sampler = Callable[[Labels], Tensor]  # labels to images (N, C, H, W) in [-1, 1], from torch's RNG
Classifier = Callable[[Tensor], tuple[Tensor, Tensor]]  # images to the logits of x1 and of x2
Scores = dict[str, Any]

FORMAT = 1  # of results.json
FEATURES = ("oracle", "inception")
CORRECTNESS = ("correctness", "x1_correctness", "x2_correctness")
K = 5  # neighbours, for density, coverage and memorisation
BLOCK = 1024  # vectors, whose distances to another block are worked out at once
MAX_COMPARED = 1800  # images a side, except in the paper preset
MIN_JUDGED = 5  # held-out images, below which the oracle's accuracy is not measured
WEAK = 0.7  # an oracle that names less of some pair's real images is too weak to judge


# ------------------------------------------------------------------------------------------------
# Statistics, to float64's accuracy, on the CPU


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
        x = block.to("cpu", torch.float64, copy=True).sub_(centre)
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
# The two networks that look at images

DIGIT_SIZE = 28  # anything larger is taken for photos, which need a deeper oracle for longer
ORACLE_VERSION = 1  # part of the cache's name: raise it when the network or its training changes
INCEPTION_URL = "https://huggingface.co/timm/inception_v3.tv_in1k/resolve/main/pytorch_model.bin"
INCEPTION_SHA256 = "57b4617f0db3d63c76f6cb62a7e0f3719470b28e5f50a0256f51b3717796ea38"


class Oracle(nn.Module):
    """Names both attributes. It meets each pair equally often, so neither gives away the other."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        convs = [(32, 5, 2), (64, 3, 2), (128, 3, 2)]  # channels, kernel and stride: to 4 × 4
        if layout.size > DIGIT_SIZE:  # at 32 pixels the first keeps them all, to tell noises apart
            convs = [(32, 3, layout.size // 32), (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 2)]
        c_in = layout.channels
        for c_out, kernel, stride in convs:
            conv = nn.Conv2d(c_in, c_out, kernel, stride, padding=kernel // 2, bias=False)
            layers, c_in = [*layers, conv, nn.BatchNorm2d(c_out), nn.ReLU()], c_out
        self.features = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 16, 128), nn.ReLU())
        self.x1, self.x2 = nn.Linear(128, layout.n1), nn.Linear(128, layout.n2)

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(y)  # (B, 128)
        return self.x1(features), self.x2(features)


def oracle_steps(dataset: Dataset) -> int:
    steps = len(dataset.oracle_train) // 5 + 50  # about a dozen passes
    return min(steps, 6000 if dataset.layout.size > DIGIT_SIZE else 2000)


def train_oracle(dataset: Dataset, device: torch.device) -> dict[str, Tensor]:
    print("Training the oracle, once for this dataset", flush=True)
    torch.manual_seed(0)
    oracle, train = Oracle(dataset.layout).to(device), dataset.oracle_train.to(device)
    steps, chance = oracle_steps(dataset), 1 / dataset.layout.counts(train)[train.x1, train.x2]
    is_even = bool(chance.min() == chance.max())
    optimiser = torch.optim.AdamW(oracle.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for _ in range(steps):
        batch = train.draw(64) if is_even else train[chance.multinomial(64, replacement=True)]
        shifted = batch.images.roll(torch.randint(-2, 3, (2,)).tolist(), dims=(2, 3))
        logits1, logits2 = oracle(data.to_float(shifted))
        optimiser.zero_grad()
        (F.cross_entropy(logits1, batch.x1) + F.cross_entropy(logits2, batch.x2)).backward()
        optimiser.step()
        schedule.step()
    return oracle.state_dict()


def load_inception(data_dir: Path) -> nn.Module:
    """InceptionV3 with torchvision's ImageNet weights, as far as its 2,048 pooled features."""
    path = data_dir / f"inception_v3-{INCEPTION_SHA256[:16]}.pth"  # torch checks this on download
    try:
        weights = torch.hub.load_state_dict_from_url(
            INCEPTION_URL, str(data_dir), file_name=path.name, check_hash=True, weights_only=True
        )
        if hashlib.sha256(path.read_bytes()).hexdigest() != INCEPTION_SHA256:
            raise ValueError("wrong SHA-256")
    except Exception as error:  # offline, or a damaged file
        raise InputError(
            f"the Inception weights could not be downloaded or read. Save {INCEPTION_URL} as "
            f"{path}, or use --features oracle."
        ) from error
    net = torchvision.models.inception_v3(aux_logits=False, init_weights=False).eval()
    net.load_state_dict(weights)
    net.fc = nn.Identity()
    for block in list(net.modules()):  # folding the batch norms in is faster, and changes nothing
        if isinstance(block, BasicConv2d):
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    return net.to(memory_format=torch.channels_last)


def cached(path: Path, sources: list[Tensor], make: Callable[[], Any]) -> Any:
    """make(), stored beside `path` under a hash of the tensors that it depends on."""
    digest = hashlib.sha256()
    for block in (block for tensor in sources for block in tensor.split(1024)):
        digest.update(block.numpy().tobytes())
    path = path.with_name(f"{path.name}-{digest.hexdigest()[:16]}.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # of runs that start together, one does the work
        if not path.exists():
            torch.save(make(), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{path} is damaged. Delete it, and it will be made again.") from error


def load_oracle(dataset: Dataset, data_dir: Path, device: torch.device) -> Oracle:
    train, oracle = dataset.oracle_train, Oracle(dataset.layout)
    path = data_dir / "cache" / f"oracle{ORACLE_VERSION}-{oracle_steps(dataset)}"
    sources = [train.images, train.x1, train.x2]
    oracle.load_state_dict(cached(path, sources, lambda: train_oracle(dataset, device)))
    return oracle.to(device).eval()


@torch.no_grad()
def inception_features(net: nn.Module, images: Tensor, device: torch.device) -> Tensor:
    print(f"Inception features of {len(images):,} images", flush=True)
    features = []
    # TF32 would make the features depend on the GPU and on the batch size.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in images.split(4 if device.type == "cpu" else 128):  # four fit a CPU's cache
            y = F.interpolate(data.to_float(batch.to(device)), 299, mode="bilinear")
            y = y.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
            features.append(net(y).cpu())
    return torch.cat(features)  # (N, 2048)


# ------------------------------------------------------------------------------------------------
# Scores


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
        if features not in FEATURES:
            raise InputError(f"unknown features {features!r}. Choose from: {', '.join(FEATURES)}.")
        self.dataset, self.layout = dataset, dataset.layout
        self.data_dir, self.device = data_dir, device
        is_even = len(self.layout.counts(dataset.held_out).unique()) == 1
        self.features, self.compare_all = features, preset == "paper" and is_even
        self.inception = load_inception(data_dir).to(device) if features == "inception" else None
        self.oracle = load_oracle(dataset, data_dir, device)
        self.worst = self.worst_pair()
        print(describe_oracle(self.worst), flush=True)

    @torch.no_grad()
    def oracle_features(self, images: Tensor) -> Tensor:
        batches = (data.to_float(batch.to(self.device)) for batch in images.split(250))
        return torch.cat([self.oracle.features(y) for y in batches])

    def embed(self, images: Tensor, keep: bool = False) -> Tensor:
        """`keep` is for real images, whose slow Inception features every later run needs too."""
        if (net := self.inception) is None:
            return self.oracle_features(images)
        if not keep:
            return inception_features(net, images, self.device)
        path = self.data_dir / "cache" / "inception"
        return cached(path, [images], lambda: inception_features(net, images, self.device))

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
        return split[rank_within(self.layout.pair(split)) < counts[split.x1, split.x2]]

    def distances(self, real: Split, fake: Split, keep: bool = False) -> Scores:
        frechet = density = coverage = None  # not measured
        if min(len(real), len(fake)) > K:
            features = self.embed(real.images, keep=True), self.embed(fake.images, keep)
            frechet, (density, coverage) = frechet_distance(*features), density_coverage(*features)
        scores = {"frechet": frechet, "coverage": coverage, "density": density}
        return scores | {"n_generated": len(fake), "n_real": len(real)}

    def copied(self, split: Split) -> Scores:
        """Equally many of each pair, since the search through the training set is slow."""
        rows = rank_within(self.layout.pair(split)).argsort(stable=True)[:MAX_COMPARED]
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
        scores["real"] = self.correctness(real) | self.distances(reference, perfect, keep=True)
        if not self.layout.is_majority(samples).any():
            scores |= self.copied(samples)
            scores["real"] |= self.copied(real)
        if len(real) < MIN_JUDGED:
            scores["real"] |= dict.fromkeys((*CORRECTNESS, "interval", "memorisation"))
        return scores

    def score(self, samples: Split) -> Scores:
        majority, unseen = self.layout.is_majority(samples), self.layout.is_unseen(samples)
        return {
            "features": self.features,
            "source": self.layout.source,
            "oracle_worst": self.worst,
            "majority": self.score_group(samples[majority]),
            "minority": self.score_group(samples[~majority & ~unseen]),
        } | ({"unseen": self.score_group(samples[unseen])} if self.layout.unseen else {})


def describe_oracle(worst: Scores) -> str:
    if worst["correctness"] is None:
        return (
            f"warning: the oracle's accuracy is not measured, since no pair has {MIN_JUDGED} "
            "held-out images. Trust grid.png over the scores."
        )
    text = "The oracle's worst pair is {pair}: {correctness:.3f} of {n_judged} held-out images."
    if worst["pairs_not_measured"]:
        text += " Pairs with too few of them are not measured: {pairs_not_measured}."
    if worst["correctness"] < WEAK:
        text += "\nwarning: that is too weak to judge. Trust grid.png over the scores."
    return text.format(**worst)


def table(results: Scores) -> str:
    distance = "FID" if results["features"] == "inception" else "Fréchet"
    keys = (*CORRECTNESS, "frechet", "coverage", "density")
    titles = ("correct", "x1", "x2", distance, "coverage", "density", "judged", "compared")
    lines = [f"{results['features'] + ' features':18}" + "".join(f"{t:>10}" for t in titles)]
    groups = [group for group in ("majority", "minority", "unseen") if group in results]
    for group in groups:
        if results[group] is None:
            lines.append(f"{group:18}not measured: no samples")
            continue
        for name, row in (group, results[group]), ("  real images", results[group]["real"]):
            cells = ["-" if row[key] is None else f"{row[key]:.3f}" for key in keys]
            cells += [str(row["n_judged"]), f"{row['n_generated']}:{row['n_real']}"]
            note = "  (- is not measured: too few images)" if row["frechet"] is None else ""
            lines.append(f"{name:18}" + "".join(f" {cell:>9}" for cell in cells) + note)
    for group in groups[1:]:
        if (row := results[group]) and "interval" in row:  # older results have neither figure
            low, high = row["interval"]
            rates = row["memorisation"], row["real"]["memorisation"]
            ours, real = ("not measured" if rate is None else f"{rate:.3f}" for rate in rates)
            lines.append(f"The 95% interval of {group} correctness is {low:.3f} to {high:.3f}")
            lines.append(f"Near copies of a training image: {ours} (held-out real images: {real})")
    for group, row in results.get("classifiers", {}).items():
        x1, x2 = ("-" if row[key] is None else f"{row[key]:.3f}" for key in ("x1", "x2"))
        lines.append(f"The method's own classifiers on real {group} images: x1 {x1}, x2 {x2}")
    return "\n".join(lines)


# ------------------------------------------------------------------------------------------------
# From a sampling function to a run's samples, grid and results


@torch.no_grad()
def generate(sampler: Sampler, labels: Labels, seed: int, device: torch.device) -> Split:
    """Samples become uint8 here, so what is scored is what is saved."""
    torch.manual_seed(seed)
    images = []
    for start in range(0, len(labels), 250):
        y = sampler(labels[start : start + 250].to(device))
        if not y.isfinite().all():
            raise InputError("the model draws non-finite pixels. Train again with another --seed.")
        images.append(data.to_uint8(y).cpu())
    return Split(labels.x1, labels.x2, labels.extra, torch.cat(images))


def every_pair(dataset: Dataset, times: int) -> Labels:
    layout = dataset.layout
    return data.asking_for(layout, torch.arange(layout.n1 * layout.n2).repeat_interleave(times))


def draw_grid(sampler: Sampler, dataset: Dataset, seed: int, device: torch.device) -> Tensor:
    """A row for each x1 and a column for each x2. Columns share a seed, so a row shares noise."""
    labels, n2 = every_pair(dataset, 1), dataset.layout.n2
    columns = [generate(sampler, labels[labels.x2 == x2], seed, device).images for x2 in range(n2)]
    return make_grid(torch.stack(columns, dim=1).flatten(0, 1), nrow=n2)


@torch.no_grad()
def accuracy(classify: Classifier, judge: Judge) -> Scores:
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


def evaluate(
    sampler: Sampler,
    judge: Judge,
    run: Path,
    settings: Scores,
    seconds: float,
    classify: Classifier | None = None,
) -> Scores:
    """Write samples.npz, grid.png and, last, the results.json that marks the run as finished."""
    dataset, device, seed = judge.dataset, judge.device, settings["seed"]
    times = math.ceil(settings["samples"] / (judge.layout.n1 * judge.layout.n2))
    samples = generate(sampler, every_pair(dataset, times), seed, device)
    data.save_npz(run / "samples.npz", samples)
    data.save_png(run / "grid.png", draw_grid(sampler, dataset, seed, device))
    results = {"settings": settings, **provenance(device), "seconds": round(seconds, 1)}
    if classify:
        results["classifiers"] = accuracy(classify, judge)
    return save_results(run / "results.json", results | judge.score(samples))


def provenance(device: torch.device) -> Scores:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "command": shlex.join(["python", Path(sys.argv[0]).name, *sys.argv[1:]]),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": torchvision.__version__,
        },
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
    }


def save_results(path: Path, results: Scores) -> Scores:
    results = {"format": FORMAT} | results
    partial = path.with_name(path.name + ".tmp")
    partial.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)
    return results


def load_results(run: Path) -> Scores:
    path = run / "results.json"
    if not path.exists():
        raise InputError(f"{run} holds no finished run. Check the path, or let its training end.")
    try:
        results = json.loads(path.read_bytes())
        version, _ = results["format"], results["settings"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it and repeat the run's command.") from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, not {FORMAT}. Update ProReGen.")
    return results


def dataset_of(run: Path, results: Scores, data_dir: Path) -> Dataset:
    """The set that a finished run was trained on."""
    flags = {key: results["settings"].get(key) for key in data.CHOSEN_BY}
    dataset = data.from_arguments(argparse.Namespace(data_dir=data_dir, **flags))
    if results.get("source", dataset.layout.source) != dataset.layout.source:
        raise InputError(f"the images or labels have changed since {run}. Restore them.")
    return dataset


def parse_device(text: str) -> torch.device:
    """The type of --device."""
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if torch.cuda.is_available() else ["cpu"]
    if text == "auto":
        return torch.device("cuda" if "cuda" in present else "cpu")
    if text not in present:
        raise argparse.ArgumentTypeError(f"torch finds no {text}. Use one of: {', '.join(present)}")
    return torch.device(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--features", choices=FEATURES, help="for distances (default: oracle; paper: inception)")
    add("--device", default="auto", type=parse_device, help="cpu or cuda (default: cuda if found)")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Score a finished run again, or a samples.npz.")
    add = parser.add_argument
    add("source", type=Path, help="a run's folder, or an .npz file with images, x1 and x2")
    data.add_arguments(parser)
    add_arguments(parser)
    add("--out", type=Path, help="a new JSON file (default for a run: RUN/results-FEATURES.json)")
    args = parser.parse_args(argv)
    if not args.source.exists():
        raise InputError(f"{args.source} does not exist. Give a run's folder or an .npz file.")
    if args.out and (args.out.exists() or not args.out.parent.is_dir()):
        raise InputError(f"--out {args.out} must name a new file in a folder that exists.")

    path = args.source
    results: Scores = {"features": "inception" if args.preset == "paper" else "oracle"}
    if args.source.is_dir():  # a run knows its own data
        path, results = args.source / "samples.npz", load_results(args.source)
        own = {key: results["settings"].get(key) for key in data.CHOSEN_BY}
        parser.set_defaults(**own)
        args = parser.parse_args(argv)
        if any(getattr(args, key) != value for key, value in own.items()):
            raise InputError(f"{args.source} was trained with {own}. Leave those flags out.")
        dataset = dataset_of(args.source, results, args.data_dir)
    else:
        dataset = data.from_arguments(args)
    features = args.features or results["features"]
    samples = data.load_npz(path, dataset.layout)
    results |= Judge(dataset, args.data_dir, args.device, features, args.preset).score(samples)
    print(table(results))
    if args.out or args.source.is_dir():
        out = args.out or args.source / f"results-{features}.json"
        save_results(out, results | {"scored": provenance(args.device)})
        print(f"Wrote {out}")


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
