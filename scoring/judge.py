"""Scores of labelled images: majority and minority apart, each beside what real images score."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

import data
from data import Dataset, InputError, Split
from imagesets.base import rank_within
from imagesets.files import cached
from scoring.inception import inception_features, load_inception
from scoring.oracle import load_oracle
from scoring.tables import CORRECTNESS, MIN_JUDGED, TRUSTED, Scores, describe_oracle

Classifier = Callable[[Tensor], tuple[Tensor, Tensor]]  # images to the logits of x1 and of x2

FEATURES = ("oracle", "inception")
MAX_COMPARED = 1800  # images a side, except in the paper preset


def statistics() -> ModuleType:
    """They stand in metrics.py, where a reader looks for them. That file imports this one."""
    import metrics

    return metrics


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
        interval = statistics().wilson_interval(scores["correctness"], n) if len(split) else None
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
        metrics = statistics()
        frechet = density = coverage = None  # not measured
        if min(len(real), len(fake)) > metrics.K:
            features = self.embed(real.images, keep=True), self.embed(fake.images, keep)
            frechet = metrics.frechet_distance(*features)
            density, coverage = metrics.density_coverage(*features)
        scores = {"frechet": frechet, "coverage": coverage, "density": density}
        return scores | {"n_generated": len(fake), "n_real": len(real)}

    def copied(self, split: Split) -> Scores:
        """Equally many of each pair, since the search through the training set is slow."""
        rows = rank_within(self.layout.pair(split)).argsort(stable=True)[:MAX_COMPARED]
        return {
            "memorisation": statistics().memorisation(split.images[rows], self.dataset.train.images)
        }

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
        # The oracle cannot vouch for a group's samples if it cannot name the real ones.
        of_real = scores["real"]["correctness"]
        return scores | {"oracle_too_weak": of_real is None or of_real < TRUSTED}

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
