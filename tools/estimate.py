"""The grid's hours and memory, from a few measured steps of each kind of run in it."""

import contextlib
import io
import shlex
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import baselines
import data
import metrics
from beyond import edit, variants
from data import InputError
from scoring.inception import inception_features, load_inception
from tools.benchmarks.rehearsal import Rehearsal, made_up, rehearse
from tools.benchmarks.timing import peak_mib, seconds

NO_COST = {"corr": 0.99, "seed": 0, "unseen": None}  # settings that change no step's time


@dataclass(frozen=True)
class Job:
    settings: Any
    borrows_stage1: bool
    is_captured: bool


def job_of(line: str) -> Job | None:
    """None for a line that trains nothing."""
    words = shlex.split(line)
    if words[0] == "test":
        return None
    script, *flags = words[2:] if words[1] == "-m" else words[1:]
    if borrows := "--stage1" in flags:  # its source is yet to be trained
        del flags[flags.index("--stage1") : flags.index("--stage1") + 2]
    readers = {"baselines.py": baselines.read, "beyond.edit": edit.read}
    read = readers.get(script, partial(variants.read, script.removesuffix(".py")))
    with tempfile.TemporaryDirectory() as empty:  # so that no stored run's settings are taken
        unflagged = [flag for flag in flags if flag != "--compile"]
        return Job(
            read([*unflagged, "--device", "cpu", "--out", empty]).settings,
            borrows,
            "--compile" in flags,
        )


@cache
def rates(s: Any, is_captured: bool, device: torch.device) -> tuple[dict[str, float], float]:
    """Seconds for a step of each stage, and for drawing one image."""
    layout, images = made_up(s.dataset)
    is_gpu, passes = device.type != "cpu", getattr(s, "sample_steps", 1)
    run = Rehearsal(
        device, *((8, 16) if is_captured else (4, 2) if is_gpu else (2, 1)), capture=is_captured
    )
    model = rehearse(layout, images, replace(s, sample_steps=1) if passes > 1 else s, run).eval()
    if not all(loss.isfinite() for losses in run.losses for loss in losses.values()):
        raise InputError(f"the {s.method} {s.model} has a non-finite loss on {device}.")
    n = 250 if is_gpu else 50
    draw = partial(metrics.generate, model.sample, images[torch.arange(n) % len(images)], 0, device)
    return run.seconds, min(seconds(draw, device) for _ in range(2)) * passes / n


def scoring_rates(
    preset: str, device: torch.device, data_dir: Path, inception: bool
) -> tuple[float, float]:
    """Seconds to score a run on oracle features, and to find one image's Inception features."""
    dataset = data.load("cmnist", data_dir=data_dir, demo=preset == "demo")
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
    training, scoring = defaultdict[int, float](float), defaultdict[int, float](float)
    for job in jobs:
        s = job.settings
        per_step, per_sample = rates(
            replace(s, **NO_COST, steps1=min(s.steps1, 99), steps2=min(s.steps2, 99)),
            job.is_captured,
            device,
        )
        steps = {"I": s.steps1, "II": s.steps2} if "II" in per_step else {"I": s.steps1 + s.steps2}
        steps["I"] *= not job.borrows_stage1
        training[s.seed] += sum(per_step[stage] * steps[stage] for stage in per_step)
        scoring[s.seed] += per_run + s.samples * (
            per_sample + per_image * (s.features == "inception")
        )
    for seed in training:  # a second scoring compares some 2,800 images
        scoring[seed] += rescored / len(training) * (per_run + 2800 * per_image)
    print(f"ok: {rates.cache_info().currsize} kinds of run take their steps and draw")

    train, score = sum(training.values()) / 3600, sum(scoring.values()) / 3600
    print(
        f"Expected, one run at a time: {(train + score) / len(training):.1f} hours a seed, and "
        f"{train + score:.1f} hours for all {len(training)}, "
        f"of which {score:.1f} is drawing and scoring."
    )
    print("That leaves out downloads, decoding, the oracles and the benchmark.")
    peak = peak_mib(device)
    print(
        f"Peak memory on {device}: "
        + (f"{peak:,.0f} MiB a run, besides its images" if peak else "not measured")
    )
