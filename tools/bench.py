"""How fast it is, as ratios that are measured side by side. Run it on an idle machine.

python -m tools.bench                           # every part
python -m tools.bench --preset paper --only stages
"""

import argparse
import contextlib
import importlib.util
import io
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import baselines
import data
import metrics
from support import capture, devices
from support.errors import InputError
from support.inception import inception_features, load_inception
from support.settings import Choice
from tools import scripts
from tools.rehearsal import Rehearsal, seconds

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

ROUNDS, VECTORS, FEATURES = 3, 10_000, 2048
BATCH = 32  # Table 13's
CPU = torch.device("cpu")


def show(what: str, theirs: float, ours: float) -> None:
    print(f"{what:52}{theirs:10.4g} s{ours:10.4g} s{theirs / ours:8.2f}x", flush=True)


# ------------------------------------------------------------------------------------------------
# Training


def in_turns(trials: list[tuple[Any, Callable]], dataset: data.Dataset) -> list[Rehearsal]:
    """Each pair of settings and notebook, with its median times. A busy spell slows all alike."""
    runs: list[list[Rehearsal]] = [[] for _ in trials]
    for _ in range(ROUNDS):
        for (s, notebook), own in zip(trials, runs, strict=True):
            own.append(notebook())
            own[-1].rehearse(dataset.layout, dataset.train, s)
    for own in runs:
        for stage in own[0].seconds:
            own[0].seconds[stage] = statistics.median(run.seconds[stage] for run in own)
    return [own[0] for own in runs]


def graphs(args: argparse.Namespace) -> None:
    if args.device.type != "cuda":
        return print("Steps as CUDA graphs are not measured, since there is no such card.")
    dataset = data.load(Choice(corr=0.98, preset=args.preset), args.data_dir)
    for name, family in baselines.FAMILIES.items():
        s, new = family.preset(args.preset, "cmnist"), partial(Rehearsal, args.device, args.steps)
        trials: Any = [(s, partial(new, capture.WARM_UP + 1, on)) for on in (False, True)]
        eager, graph = in_turns(trials, dataset)
        show(f"A step of {name} as a graph: eager", eager.seconds["I"], graph.seconds["I"])


def stages(args: argparse.Namespace) -> None:
    """Parameters (Table 11) and time (Table 13), on Colored-MNIST at 98%."""
    dataset = data.load(Choice(corr=0.98, preset=args.preset), args.data_dir)
    total, majority = len(dataset.train), int(dataset.layout.is_majority(dataset.train).sum())
    notebook = partial(Rehearsal, args.device, args.steps, 1)
    print(f"{'':18}{'parameters':>12}{'s a step':>12}{'s an epoch':>12}{'to naive':>12}")
    for model in baselines.FAMILIES:
        trials: Any = []
        for method in "naive", "reweight", "proregen", "published", "plus":
            s = scripts.of_settings({"method": method, "model": model}).preset(
                args.preset, "cmnist"
            )
            trials.append((replace(s, batch1=BATCH, batch2=BATCH), notebook))
        naive, reweight, ours, published, plus = in_turns(trials, dataset)
        for name, run, stage, images in (
            ("naive", naive, "I", total),
            ("reweight", reweight, "I", total),
            ("stage I", ours, "I", majority),
            ("stage II", ours, "II", total - majority),
            ("published II", published, "II", total - majority),
            ("ProReGen+ II", plus, "II", total - majority),
        ):
            step = run.seconds[stage]
            epoch, naive_epoch = step * images / BATCH, naive.seconds["I"] * total / BATCH
            print(
                f"{model:5}{name:13}{run.parameters[stage]:12,}{step:12.4f}"
                f"{epoch:12.1f}{epoch / naive_epoch:12.3f}",
                flush=True,
            )


# ------------------------------------------------------------------------------------------------
# Scoring, beside the usual implementations


def with_prdc(real: Tensor, fake: Tensor) -> object:
    """It has one entry point, which works out precision and recall as well."""
    with contextlib.redirect_stdout(io.StringIO()):
        return importlib.import_module("prdc").compute_prdc(real.numpy(), fake.numpy(), metrics.K)


def with_sqrtm(real: Tensor, fake: Tensor) -> float:
    cov1, cov2 = (np.cov(x.numpy(), rowvar=False) for x in (real, fake))
    root = scipy.linalg.sqrtm(cov1 @ cov2).real
    return float((real.mean(0) - fake.mean(0)).square().sum()) + np.trace(cov1 + cov2 - 2 * root)


def distances(args: argparse.Namespace) -> None:
    real, fake = torch.rand(2, VECTORS, FEATURES)
    for name, ours, theirs, package in (
        ("Density and coverage", metrics.density_coverage, with_prdc, "prdc"),
        ("Fréchet distance", metrics.frechet_distance, with_sqrtm, "scipy"),
    ):
        what = f"{name}, {VECTORS:,} vectors: {package}"
        if importlib.util.find_spec(package):
            show(what, *(seconds(partial(f, real, fake), CPU) for f in (theirs, ours)))
        else:
            print(f"{what:52}not measured: run pip install {package}")


def inception(args: argparse.Namespace) -> None:
    what = "Inception, 32 images on a CPU: torchvision"
    try:
        ours = load_inception(args.data_dir)
    except InputError as error:
        return print(f"{what:52}not measured: {error}")
    theirs = torchvision.models.inception_v3(aux_logits=False, init_weights=False).eval()
    images = torch.randint(256, (32, 3, 28, 28), dtype=torch.uint8)
    works = [
        lambda: theirs(F.interpolate(data.to_float(images), 299, mode="bilinear")),
        lambda: inception_features(ours, images, CPU),
    ]
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        times = [[seconds(work, CPU) for work in works] for _ in range(ROUNDS)]
    show(what, *map(statistics.median, zip(*times, strict=True)))


PARTS = {"stages": stages, "steps": graphs, "statistics": distances, "inception": inception}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure costs, and speed beside the usual way.")
    add = parser.add_argument
    add("--only", nargs="+", default=list(PARTS), choices=PARTS, help="default: every part")
    add("--preset", default="small", choices=("demo", "small", "paper"), help="default: small")
    add("--steps", default=10, type=int, help="timed in each round (default: 10)")
    args = devices.parse_with_machine(parser, argv)
    if args.steps < 1:
        raise InputError("give --steps a whole number from 1.")

    print(f"The {args.preset} preset on {devices.hardware(args.device)}")
    print("A comparison reads: our work, the other way, its cost, our cost, and their ratio.")
    for name in args.only:
        print(f"\n[{name}]", flush=True)
        torch.manual_seed(0)
        PARTS[name](args)


if __name__ == "__main__":
    metrics.exit_on_error(main)
