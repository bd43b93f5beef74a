"""Judge generated images: correctness, Fréchet distance (FID), density and coverage.

    python metrics.py RUN --features inception      # score a finished run again
    python metrics.py samples.npz --dataset cmnist  # score anyone's samples, or a folder of them

Majority and minority are scored apart, each against held-out real images of the same pairs. The
statistics stand here. The judge that applies them is in scoring/, and the bookkeeping of a run,
which the model scripts also reach through this file, is in records/.
"""

import argparse
import math
from dataclasses import asdict
from functools import reduce
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from data import InputError, exit_on_error
from records.command import AFTER_ANY_STAGE1, Command, read_command
from records.devices import half_precision, parse_device
from records.flags import add_arguments, add_diffusion_arguments, command_line
from records.folders import contradiction
from records.formats import FORMAT, load_checkpoint, load_results, save_results
from records.results import dataset_of, evaluate, provenance
from records.run import Notebook, Run, write_samples
from records.settings import RunSettings, new_dataset
from scoring.judge import Judge
from scoring.samples import every_pair, generate
from scoring.tables import CORRECTNESS, MIN_JUDGED, Scores, table

K = 5  # neighbours, for density, coverage and memorisation
BLOCK = 1024  # vectors, whose distances to another block are worked out at once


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
# Command line


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Score a finished run again, or a samples.npz.")
    add = parser.add_argument
    add("source", type=Path, help="a run, a labelled folder, or an .npz with images, x1 and x2")
    data.add_arguments(parser)
    add_arguments(parser)
    add("--equal-counts", action="store_true", help="compare as few images as `small` does")
    add("--out", type=Path, help="a new JSON file (default for a run: RUN/results-FEATURES.json)")
    parser.set_defaults(**dict.fromkeys(data.CHOSEN_BY))
    args = parser.parse_args(argv)
    given = data.tidied({k: vars(args)[k] for k in data.CHOSEN_BY if vars(args)[k] is not None})
    if not args.source.exists():
        raise InputError(f"{args.source} does not exist. Give a folder or an .npz file.")
    if args.out and (args.out.exists() or not args.out.parent.is_dir()):
        raise InputError(f"--out {args.out} must name a new file in a folder that exists.")

    is_run = any((args.source / name).exists() for name in ("checkpoint.pt", "results.json"))
    if is_run:  # it knows its own data
        path, results = args.source / "samples.npz", load_results(args.source)
        s = results["settings"]
        if difference := contradiction({"settings": s}, given, asdict(RunSettings())):
            raise InputError(f"{args.source} has other settings: {difference}. Leave that out.")
        dataset = dataset_of(args.source, results, args.data_dir)
    else:
        s = new_dataset(given)
        path, results = (
            args.source,
            {"features": "inception" if s["preset"] == "paper" else "oracle"},
        )
        dataset = data.from_settings(s, args.data_dir)
    features = args.features or results["features"]
    samples = (data.load_folder if path.is_dir() else data.load_npz)(path, dataset.layout)
    counts_of = "small" if args.equal_counts else s["preset"]
    results |= Judge(dataset, args.data_dir, args.device, features, counts_of).score(samples)
    print(table(results))
    if args.out or is_run:
        out = args.out or args.source / f"results-{features}.json"
        save_results(out, results | {"scored": provenance(args.device)})
        print(f"Wrote {out}")


# Names that earlier releases had here still work.
from beyond.released import forward  # noqa: E402

forward("metrics", globals())

if __name__ == "__main__":
    exit_on_error(main)
