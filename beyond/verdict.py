"""Do some images help? Two classifiers are trained with them, and in the usual ways without.

One is a small network that starts from scratch. The other is a linear probe on a pretrained one.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from baselines import classifier
from data import Dataset, Split, at_most, fixed_rng
from support import devices, runs
from support.errors import InputError, as_typed
from support.inception import inception_features, load_inception
from support.preview import TOO_FEW
from support.show import MIN_JUDGED, Scores

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH, SEEDS = 64, 5
USEFUL = 0.1  # a gain in accuracy: where even that is ruled out, the images do not help
OURS = "with samples"
PROBE_SIZE, PROBE_DECAY, PROBE_IMAGES = 139, 0.1, 600  # pixels, L2 weight, and images of a pair
TITLES = {
    "biased": "biased",
    "re-weighted": "re-weighted",
    "jitter": "re-weighted + colour jitter",
    OURS: "re-weighted + our images",
    "group DRO": "group DRO",
}


class Examples(NamedTuple):
    images: Tensor  # (N, C, H, W) uint8
    label: Tensor  # what the classifier is to name
    pair: Tensor
    is_rare: Tensor


def even(pair: Tensor) -> Tensor:
    """Each image's weight, if every pair is to count equally."""
    return 1 / pair.bincount()[pair]


def jittered(y: Tensor) -> Tensor:
    """The usual colour jitter, by image: brightness, contrast and saturation ±0.4, and hue ±0.1."""
    brightness, contrast, saturation, hue = 2 * torch.rand(4, len(y), 1, 1, 1, device=y.device) - 1
    y = (y + 1) * (1 + 0.4 * brightness)
    y = torch.lerp(y.mean((1, 2, 3), keepdim=True), y, 1 + 0.4 * contrast)
    grey, angle = y.mean(1, keepdim=True), 0.1 * hue * 2 * math.pi
    turned = (y.roll(1, dims=1) - y.roll(-1, dims=1)) / math.sqrt(3)  # by 90° about the grey axis
    colour = (y - grey) * angle.cos() + turned * angle.sin()
    return (grey + colour * (1 + 0.4 * saturation) - 1).clamp(-1, 1)


def fit(net: nn.Module, train: Examples, way: str, steps: int, dro: float | None = None) -> None:
    """`dro` is the weight decay of group DRO (Sagawa et al., 2020)."""
    device, is_dro = next(net.parameters()).device, way == "group DRO"
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=dro or 0.0 if is_dro else 0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    chance = torch.ones(len(train.pair)) if way == "biased" else even(train.pair)
    summed = torch.zeros(int(train.pair.max()) + 1, device=device)  # each pair's losses so far
    for rows in chance.multinomial(steps * BATCH, replacement=True).split(BATCH):
        images, label, pair, _ = (column[rows].to(device) for column in train)
        y = images / 127.5 - 1
        losses = F.cross_entropy(
            net(jittered(y) if way == "jitter" else y), label, reduction="none"
        )
        loss = losses.mean()
        if is_dro:  # the pairs that have done worst so far weigh most
            member = F.one_hot(pair, len(summed)).float()
            by_pair = losses @ member / member.sum(0).clamp(min=1)
            summed = summed + by_pair.detach()
            loss = (0.01 * summed).softmax(0) @ by_pair
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


def probed(train: Examples, held: Examples, way: str) -> Tensor:
    """Which held-out images a logistic regression names rightly. Here `images` are features."""
    mean, spread = train.images.mean(0), train.images.std(0).mean()
    weight = torch.ones(len(train.pair)) if way == "biased" else even(train.pair)
    net, features = nn.Linear(len(mean), int(train.label.max()) + 1), (train.images - mean) / spread
    optimiser = torch.optim.LBFGS(net.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        losses = F.cross_entropy(net(features), train.label, reduction="none")
        total = losses @ weight / weight.sum() + PROBE_DECAY * net.weight.square().sum() / 2
        total.backward()
        return total

    optimiser.step(loss)
    return net((held.images - mean) / spread).argmax(1) == held.label


def welch_margin(parts: list[tuple[float, int]]) -> float:
    """The 95% margin of a sum of independent errors, each with its variance and its freedom."""
    from scipy.special import stdtrit  # here, since scipy is slow to import

    if (variance := sum(part for part, _ in parts)) == 0:
        return 0.0
    freedom = variance**2 / sum(part**2 / n for part, n in parts)
    return float(stdtrit(freedom, 0.975)) * math.sqrt(variance)


def estimate(values: Tensor, weight: Tensor, groups: Tensor) -> tuple[float, float, str]:
    """The weighted mean of (seeds, images), its 95% margin, and what most of that comes from.

    Images of one group, such as a patient's, count as one draw.
    """
    weight = weight / weight.sum()
    by_seed, by_image = values @ weight, values.mean(0)
    mean, draws = by_seed.mean(), max(len(groups[weight > 0].unique()), 2)
    by_group = groups.bincount(weight * (by_image - mean))
    of_images = float(by_group.square().sum()) * draws / (draws - 1) + 1 / draws**2
    of_seeds = float(by_seed.var()) / len(values) if len(values) > 1 else 0.0
    margin = welch_margin([(of_images, draws - 1), (of_seeds, max(len(values) - 1, 1))])
    limit = "too few held-out images" if of_images > of_seeds else "classifiers that vary so"
    return float(mean), margin, limit


def accuracy(right: Tensor, held: Examples, groups: Tensor) -> Scores:
    """From (seeds, images): the mean of the pairs, the rare pairs together, and the worst pair."""
    enough = (held.pair.bincount() >= MIN_JUDGED).nonzero()[:, 0]
    scores: Scores = {"mean": estimate(right, even(held.pair), groups)[0], "worst": None}
    scores["rare"] = estimate(right, held.is_rare.float(), groups)[0]
    if len(enough):
        by_pair = torch.stack([right[:, held.pair == pair].mean(1) for pair in enough])
        worst = held.pair == enough[by_pair.mean(1).argmin()]
        scores["worst"] = float(by_pair.amin(0).mean())
        scores["margin"] = estimate(right, worst.float(), groups)[1]
    return scores


def verdict(
    right: dict[str, Tensor], held: Examples, groups: Tensor, classes: int
) -> tuple[str, str]:
    """The finding, and the figures that go after it.

    It is on the rare pairs together, against the best other way, seed by seed and image by image.
    """
    rare, usual = held.is_rare.float(), (~held.is_rare).float()
    best = max((way for way in right if way != OURS), key=lambda way: (right[way] @ rare).sum())
    gain, margin, limit = estimate(right[OURS] - right[best], rare, groups)
    figures = f"{gain:+.2f} ± {margin:.2f} on the rare pairs, against {TITLES[best]}"
    change, noise, _ = (
        estimate(right[OURS] - right[best], usual, groups) if usual.any() else (0, 0, "")
    )
    if gain < -margin or change < -max(gain, noise):
        # A small loss on the majority that the gain makes up for, within the noise, is no harm.
        is_even = gain > 0 and -change < min(USEFUL, gain + math.hypot(margin, noise))
        said = "does not help" if is_even else "hurts"
        return said, f": {figures}, and {change:+.2f} ± {noise:.2f} on the majority"
    if gain <= margin:
        if gain + margin < USEFUL:
            return "does not help", f": {figures}"
        return "cannot tell", f", with {limit}: {figures}"
    # Guessing beats a classifier that x2 misleads. So both parts have to be above chance.
    for part in filter(torch.any, (rare, usual)):
        mean, noise, _ = estimate(right[OURS], part * even(2 * held.label + held.is_rare), groups)
        if mean - noise <= 1 / classes:
            return "does not help", f": {figures}, but with them it does no better than chance"
    return "helps", f": {figures}"


def from_scratch(
    train: Examples, held: Examples, way: str, seed: int, device: torch.device, **how: Any
) -> Tensor:
    """Which held-out images a small network names rightly."""
    devices.seed(seed, device)  # so every way starts from the same weights
    _, channels, size, _ = train.images.shape
    net = classifier(channels, size, int(train.label.max()) + 1).to(device)
    fit(net, train, way, **how)
    with torch.no_grad():
        named = [net(y.to(device) / 127.5 - 1).argmax(1) for y in held.images.split(500)]
    return torch.cat(named).cpu() == held.label


def joined(*parts: Examples) -> Examples:
    return Examples(*map(torch.cat, zip(*parts, strict=True)))


def try_downstream(
    dataset: Dataset,
    samples: Split,
    seed: int,
    device: torch.device,
    data_dir: Path,
    steps: int | None = None,
    dro: float | None = None,
) -> Scores:
    """Do these images help a classifier of x1? The answer is what downstream.json holds."""
    layout = dataset.layout

    def examples(part: Split) -> Examples:
        return Examples(part.images, part.x1, layout.pair(part), ~layout.is_majority(part))

    train, extra, held = map(examples, (dataset.train, samples, dataset.held_out))
    groups = torch.arange(len(held.pair)) if dataset.groups is None else dataset.groups
    steps = steps or min(max(len(train.pair) // 3, 300), 1500)  # some twenty passes
    record: Scores = {"steps": steps, "dro": dro, "accuracy": {}}
    if (n := int(held.is_rare.sum())) < TOO_FEW:
        why = f"cannot tell, with too few held-out images: the rare pairs have {n} of {TOO_FEW}"
        return record | {"finding": "cannot tell", "verdict": why}

    def judged(right: dict[str, Tensor]) -> Scores:
        scores = {way: accuracy(right[way], held, groups) for way in right}
        finding, figures = verdict(right, held, groups, layout.n1)
        return {"accuracy": scores, "finding": finding, "verdict": finding + figures}

    right = {}
    for way in (way for way in TITLES if way != "group DRO" or dro is not None):
        print(f"Training {SEEDS} classifiers: {TITLES[way]}", flush=True)
        given = joined(train, extra) if way == OURS else train
        seeds = range(seed, seed + SEEDS)
        named = [from_scratch(given, held, way, i, device, steps=steps, dro=dro) for i in seeds]
        right[way] = torch.stack(named).float()
    record |= judged(right)

    try:
        net = load_inception(data_dir).to(device)
    except InputError as error:
        why = str(error).removesuffix(", or use --features oracle.")
        why = f"not run, since {why}. Then run: {as_typed('tools.downstream', 'RUN')}"
        return record | {"probe": {"accuracy": {}, "finding": "not run", "verdict": why}}
    most = torch.full((layout.n1, layout.n2), PROBE_IMAGES)
    few = (examples(part[at_most(most, part, fixed_rng())]) for part in (dataset.train, samples))
    train, extra, held = (
        part._replace(images=inception_features(net, part.images, device, PROBE_SIZE))
        for part in (*few, held)
    )
    ways = {"biased": train, "re-weighted": train, OURS: joined(train, extra)}
    right = {way: probed(given, held, way)[None].float() for way, given in ways.items()}
    return record | {"probe": judged(right)}


def table(record: Scores) -> str:
    columns, lines = {"mean": "mean", "rare": "rare pairs", "worst": "worst pair"}, []
    for which, tried in answers(record).items():
        rows = [["accuracy on x1", *columns.values()]] if tried["accuracy"] else []
        for way, row in tried["accuracy"].items():
            cells = ("-" if row.get(key) is None else f"{row[key]:.3f}" for key in columns)
            rows.append([TITLES[way], *cells])
        lines += ["{:30}{:>8}{:>12}{:>12}".format(*row) for row in rows]
        lines.append(f"Verdict on these images, for {which}: {tried['verdict']}")
    return "\n".join(lines)


def answers(record: Scores) -> dict[str, Scores]:
    found = {"a small classifier that is trained from scratch": record}
    return found | (
        {"a linear probe on a pretrained network": record["probe"]} if "probe" in record else {}
    )


def load(run: Path) -> Scores | None:
    """None if nobody has tried the run's images, or only before there were verdicts."""
    if not (path := run / "downstream.json").exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        return record if "finding" in record else runs.older().with_findings(record)
    except (ValueError, KeyError, TypeError):
        command = as_typed("tools.downstream", run)
        raise InputError(
            f"{path} is damaged. Restore it, or delete it and run: {command}"
        ) from None


def save(run: Path, record: Scores) -> Scores:
    """A probe that could not be run leaves an earlier one's answer standing."""
    is_skipped = record.get("probe", {}).get("finding") == "not run"
    if is_skipped and (earlier := load(run)) and "probe" in earlier:
        record = record | {"probe": earlier["probe"]}
    return runs.save_results(run / "downstream.json", record)


def recorded(run: Path) -> str:
    """Whether the run's images helped a classifier, as far as anyone has tried."""
    if record := load(run):
        return table(record)
    command = as_typed("tools.downstream", run)
    return f"There is no verdict on whether these images help a classifier. For one, run: {command}"


def refuse_harm(run: Path, anyway: bool, remedy: str = "--anyway") -> None:
    if anyway or not (record := load(run)):
        return
    for which, tried in answers(record).items():
        if tried["finding"] == "hurts":
            raise InputError(
                f"these images did harm to {which} ({tried['verdict']}). "
                f"{remedy} gives them all the same."
            )
