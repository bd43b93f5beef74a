"""The metrics beside the usual implementations, and how their cost grows with the samples."""

import argparse
import contextlib
import importlib.util
import io
import math
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

import data
import metrics
from scoring.inception import inception_features, load_inception
from tools.benchmarks.timing import in_turns, not_measured, peak_mib, seconds, show

CPU, FEATURES, VECTORS = torch.device("cpu"), 2048, 10_000
Statistic = Callable[[Tensor, Tensor], object]


def with_prdc(real: Tensor, fake: Tensor) -> object:
    """It has one entry point, which works out precision and recall as well."""
    with contextlib.redirect_stdout(io.StringIO()):
        return importlib.import_module("prdc").compute_prdc(real.numpy(), fake.numpy(), metrics.K)


def with_sqrtm(real: Tensor, fake: Tensor) -> float:
    cov1, cov2 = (np.cov(x.numpy(), rowvar=False) for x in (real, fake))
    root = importlib.import_module("scipy.linalg").sqrtm(cov1 @ cov2).real
    return float((real.mean(0) - fake.mean(0)).square().sum()) + np.trace(cov1 + cov2 - 2 * root)


def measure(statistic: Statistic, n: int, features: int) -> tuple[float, float]:
    torch.manual_seed(0)
    real, fake = torch.rand(2, n, features)
    statistic(real[:20, :10], fake[:20, :10])  # so that its imports are not counted
    before = peak_mib(CPU) or math.nan
    return seconds(partial(statistic, real, fake), CPU), max(
        (peak_mib(CPU) or math.nan) - before, 1
    )


def cost(statistic: Statistic, n: int) -> tuple[float, float]:
    """Seconds, and MiB beyond the inputs. A process has one peak, so each gets a new process.

    Windows does not tell it, and there the memory is nan.
    """
    method = "spawn" if sys.platform == "win32" else "forkserver"
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(measure, statistic, n, FEATURES).result()


def statistics(args: argparse.Namespace) -> None:
    for name, ours, theirs, package, need in (
        ("Density and coverage", metrics.density_coverage, with_prdc, "prdc", "100x and 10x"),
        ("Fréchet distance", metrics.frechet_distance, with_sqrtm, "scipy", "10x and 10x"),
    ):
        what, (time, memory) = f"{name}, {VECTORS:,} vectors: {package}", cost(ours, VECTORS)
        if importlib.util.find_spec(package):
            their_time, their_memory = cost(theirs, VECTORS)
            show(what, their_time, time)
            show("  memory", their_memory, memory, "MiB")
        else:
            not_measured(what, f"run pip install {package}")
        tenth = cost(ours, VECTORS // 10)
        growth = f"{time / tenth[0]:.1f}x the time and {memory / tenth[1]:.1f}x the memory"
        print(f"  ten times the vectors take {growth}; the job allows {need}")


def inception(args: argparse.Namespace) -> None:
    what = "Inception, 32 images on a CPU: torchvision"
    try:
        ours = load_inception(args.data_dir)
    except data.InputError as error:
        return not_measured(what, str(error))
    theirs = torchvision.models.inception_v3(aux_logits=False, init_weights=False).eval()
    images = torch.randint(256, (32, 3, 28, 28), dtype=torch.uint8)
    works = [
        lambda: theirs(F.interpolate(data.to_float(images), 299, mode="bilinear")),
        lambda: inception_features(ours, images, CPU),
    ]
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        times = in_turns(works, CPU, rounds=3)
    show(what, times[0], times[1])
