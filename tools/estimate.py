"""The grid's hours and memory, from a few measured steps of each kind of run in it."""

import contextlib
import io
import shutil
import sys
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import data
import metrics
from support.errors import InputError
from support.inception import inception_features, load_inception
from support.settings import Choice
from tools import grid
from tools.rehearsal import Rehearsal, made_up, seconds

import torch

NO_COST = {"corr": 0.99, "seed": 0, "unseen": None}  # settings that change no step's time


@dataclass(frozen=True)
class Job:
    settings: Any
    borrows_stage1: bool
    is_captured: bool


def job_of(line: str) -> Job | None:
    """None for a line that trains nothing, or only the small model with continuous attributes."""
    if line.startswith("run=") or "beyond.continuous" in line:
        return None
    return Job(grid.settings_of(line), " --stage1 " in line, "--no-compile" not in line)


def peak_mib(device: torch.device) -> float | None:
    """The most memory that this process has held there, where the system says."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**20
    per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib


@cache
def rates(s: Any, is_captured: bool, device: torch.device) -> tuple[dict[str, float], float, int]:
    """Seconds for a step of each stage and for drawing one image, and a finished run's bytes."""
    layout, images = made_up(s.dataset, s.size)
    is_gpu, passes = device.type != "cpu", getattr(s, "sample_steps", 1)
    n, warm_up = (8, 16) if is_captured else (4, 2) if is_gpu else (2, 1)
    run = Rehearsal(device, n, warm_up, is_captured)
    model = run.rehearse(layout, images, replace(s, sample_steps=1) if passes > 1 else s).eval()
    if not all(loss.isfinite() for losses in run.losses for loss in losses.values()):
        raise InputError(f"the {s.method} {s.model} has a non-finite loss on {device}.")
    n = 250 if is_gpu else 50
    draw = partial(metrics.generate, model.sample, images[torch.arange(n) % len(images)], 0, device)
    floats = sum(w.numel() for w in model.parameters()) + 2 * list(run.parameters.values())[-1]
    size = 4 * floats + s.samples * images.images[0].numel()  # at most: the samples are packed
    return run.seconds, min(seconds(draw, device) for _ in range(2)) * passes / n, size


def scoring_rates(
    preset: Any, device: torch.device, data_dir: Path, inception: bool
) -> tuple[float, float]:
    """Seconds to score a run on oracle features, and to find one image's Inception features."""
    dataset = data.load(Choice(preset=preset), data_dir)
    with contextlib.redirect_stdout(io.StringIO()):
        judge = metrics.Judge(dataset, data_dir, device, preset=preset)
        per_run, n = (
            seconds(partial(judge.score, dataset.held_out), device),
            8 if device.type == "cpu" else 256,
        )
        if not inception:
            return per_run, 0.0
        net = load_inception(data_dir).to(device)
        embed = partial(inception_features, net, dataset.held_out.images[:n], device)
        return per_run, min(seconds(embed, device) for _ in range(2)) / n


def report(lines: list[str], preset: str, device: torch.device, data_dir: Path) -> None:
    jobs = [job for line in lines if (job := job_of(line))]
    rescored = sum("--features inception" in line for line in lines)
    uses_inception = any(job.settings.features == "inception" for job in jobs)
    per_run, per_image = scoring_rates(preset, device, data_dir, uses_inception or rescored > 0)
    training, scoring = (
        0.0,
        rescored * (per_run + 2800 * per_image),
    )  # it compares some 2,800 images
    seeds, disk = len({job.settings.seed for job in jobs}), 0
    for job in jobs:
        s, is_captured = job.settings, job.is_captured and device.type == "cuda"
        kind = replace(s, **NO_COST, steps1=min(s.steps1, 99), steps2=min(s.steps2, 99))
        per_step, per_sample, size = rates(kind, is_captured, device)
        steps = {"I": s.steps1, "II": s.steps2} if "II" in per_step else {"I": s.steps1 + s.steps2}
        steps["I"] *= not job.borrows_stage1
        training += sum(per_step[stage] * steps[stage] for stage in per_step)
        scoring += per_run + s.samples * (per_sample + per_image * (s.features == "inception"))
        disk += size
    print(f"ok: {rates.cache_info().currsize} kinds of run take their steps and draw")

    hours = (training + scoring) / 3600
    print(
        f"Expected, one run at a time: {hours / seeds:.1f} hours a seed, and {hours:.1f} hours for "
        f"all {seeds}, of which {scoring / 3600:.1f} is drawing and scoring."
    )
    free = shutil.disk_usage(".").free
    print(f"The runs take up to {disk / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB are free.")
    print(
        "That leaves out downloads, decoding, the oracles, the continuous runs and the benchmark."
    )
    peak = peak_mib(device)
    print(
        f"Peak memory on {device}: "
        + (f"{peak:,.0f} MiB a run, besides its images" if peak else "not measured")
    )
