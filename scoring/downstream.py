"""Do a run's images help? A classifier of x1 is trained with them, and in three ways without."""

import math
import statistics
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from scipy.stats import t as student
from torch import Tensor, nn

import data
from data import Dataset, Layout, Split
from scoring.tables import MIN_JUDGED, Scores

BATCH, SEEDS = 64, 3
TOO_FEW, ENOUGH = 30, 200  # held-out images a pair. With ENOUGH, a difference is known to ±0.1.
OURS = "with samples"
TITLES = {
    "biased": "biased",
    "re-weighted": "re-weighted",
    "jitter": "re-weighted + colour jitter",
    OURS: "re-weighted + our images",
    "group DRO": "group DRO",
}


def classifier(layout: Layout) -> nn.Module:
    net = nn.Sequential()
    for c_in, c_out in pairwise([layout.channels, 16, 32, 64]):
        net.extend([nn.Conv2d(c_in, c_out, 4, 2, 1), nn.LeakyReLU(0.2)])
    return net.extend([nn.Flatten(), nn.Linear(64 * (layout.size // 8) ** 2, layout.n1)])


def even(layout: Layout, split: Split) -> Tensor:
    """Each image's chance, if every pair is to come up equally often."""
    return 1 / layout.counts(split)[split.x1, split.x2]


def training_sets(dataset: Dataset, samples: Split) -> dict[str, tuple[Split, Tensor]]:
    """The images of each way, and the chance with which each is drawn."""
    layout, train = dataset.layout, dataset.train
    both = replace(train, extra=train.extra[:, :0]).join(
        replace(samples, extra=samples.extra[:, :0])
    )
    return {
        "biased": (train, torch.ones(len(train))),
        "re-weighted": (train, even(layout, train)),
        OURS: (both, even(layout, both)),
    }


def jittered(y: Tensor) -> Tensor:
    """The usual colour jitter, by image: brightness, contrast and saturation ±0.4, and hue ±0.1."""
    brightness, contrast, saturation, hue = 2 * torch.rand(4, len(y), 1, 1, 1, device=y.device) - 1
    y = (y + 1) * (1 + 0.4 * brightness)
    y = torch.lerp(y.mean((1, 2, 3), keepdim=True), y, 1 + 0.4 * contrast)
    grey, angle = y.mean(1, keepdim=True), 0.1 * hue * 2 * math.pi
    turned = (y.roll(1, dims=1) - y.roll(-1, dims=1)) / math.sqrt(3)  # by 90° about the grey axis
    colour = (y - grey) * angle.cos() + turned * angle.sin()
    return (grey + colour * (1 + 0.4 * saturation) - 1).clamp(-1, 1)


def fit(
    net: nn.Module,
    split: Split,
    chance: Tensor,
    steps: int,
    device: torch.device,
    jitter: bool = False,
    dro: tuple[Layout, float] | None = None,
) -> None:
    """`dro` asks for group DRO (Sagawa et al., 2020) over a layout's pairs, with a weight decay."""
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=dro[1] if dro else 0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    summed = torch.zeros((), device=device)  # each pair's losses so far
    for rows in chance.multinomial(steps * BATCH, replacement=True).split(BATCH):
        batch = split[rows].to(device)
        y = data.to_float(batch.images)
        losses = F.cross_entropy(net(jittered(y) if jitter else y), batch.x1, reduction="none")
        loss = losses.mean()
        if dro:  # the pairs that have done worst so far weigh most
            member = F.one_hot(dro[0].pair(batch), dro[0].n1 * dro[0].n2).float()
            by_pair = losses @ member / member.sum(0).clamp(min=1)
            summed = summed + by_pair.detach()
            loss = (0.01 * summed).softmax(0) @ by_pair
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


@torch.no_grad()
def accuracy(net: nn.Module, dataset: Dataset, device: torch.device) -> Scores:
    """On held-out real images: the mean over the pairs that have enough of them, and the worst."""
    layout, real = dataset.layout, dataset.held_out
    counts = layout.counts(real)
    if not (enough := counts >= MIN_JUDGED).any():
        return {"mean": None, "worst": None}
    named = [net(data.to_float(y.to(device))).argmax(1).cpu() for y in real.images.split(500)]
    by_pair = (layout.counts(real[torch.cat(named) == real.x1]) / counts)[enough]
    return {"mean": float(by_pair.mean()), "worst": float(by_pair.min())}


def smallest_pair(dataset: Dataset) -> int:
    """The fewest held-out images of a pair that the set has at all."""
    trained, held_out = map(dataset.layout.counts, (dataset.train, dataset.held_out))
    return int(held_out[trained + held_out > 0].min())


def pooled(by_seed: list[Scores], n: int) -> Scores:
    """Means over seeds. The worst pair's 95% margin has the spread of seeds and of n images."""
    if by_seed[0]["worst"] is None:
        return by_seed[0]
    worst = [scores["worst"] for scores in by_seed]
    of_seeds = student.ppf(0.975, len(worst) - 1) * statistics.stdev(worst) / len(worst) ** 0.5
    n = max(n, MIN_JUDGED)
    p = (statistics.mean(worst) * n + 2) / (n + 4)  # Agresti and Coull's, which holds near 0 and 1
    return {
        "mean": statistics.mean(scores["mean"] for scores in by_seed),
        "worst": statistics.mean(worst),
        "margin": math.hypot(of_seeds, 1.96 * math.sqrt(p * (1 - p) / (n + 4))),
        "worst_by_seed": worst,
    }


def compare(
    dataset: Dataset,
    samples: Split,
    steps: int,
    seed: int,
    device: torch.device,
    dro: float | None = None,
) -> Scores:
    sets, layout = training_sets(dataset, samples), dataset.layout
    sets |= {"jitter": sets["re-weighted"]} | (
        {} if dro is None else {"group DRO": sets["re-weighted"]}
    )
    scores = {}
    for way in filter(sets.__contains__, TITLES):
        print(f"Training {SEEDS} classifiers: {TITLES[way]}", flush=True)
        by_seed = []
        for i in range(SEEDS):
            torch.manual_seed(seed + i)  # so every way starts from the same weights
            net = classifier(layout).to(device)
            robust = (layout, dro) if way == "group DRO" and dro is not None else None
            fit(net, *sets[way], steps, device, way == "jitter", robust)
            by_seed.append(accuracy(net, dataset, device))
        scores[way] = pooled(by_seed, smallest_pair(dataset))
    return scores


def verdict(scores: Scores, n: int) -> str:
    """On the worst pair, against the best of the other ways. A gain within its margin is none."""
    too_few = f"too few held-out images to tell: a pair has {n}, and {ENOUGH} of each would do"
    if n < TOO_FEW:
        return too_few
    best = max((way for way in scores if way != OURS), key=lambda way: scores[way]["worst"])
    gain = scores[OURS]["worst"] - scores[best]["worst"]
    margin = math.hypot(scores[OURS]["margin"], scores[best]["margin"])
    figures = f"{gain:+.2f} ± {margin:.2f} on the worst pair, against {TITLES[best]}"
    if gain > margin:
        return f"helps: {figures}"
    if gain < -margin:
        return f"does not help: {figures}"
    return f"does not help measurably: {figures}" if n >= ENOUGH else too_few


def table(record: Scores) -> str:
    lines = [f"{'accuracy on x1':30}{'mean':>8}{'worst pair':>16}"] if record["accuracy"] else []
    for way, row in record["accuracy"].items():
        cells = "not measured"
        if row["worst"] is not None:
            cells = f"{row['mean']:8.3f}{row['worst']:8.3f} ± {row.get('margin', math.nan):.3f}"
        lines.append(f"{TITLES[way]:30}{cells}")
    return "\n".join(
        [*lines, f"Verdict on training a classifier with these images: {record['verdict']}"]
    )
