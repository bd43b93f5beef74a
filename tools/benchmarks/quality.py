"""Time to the same quality: plus beside the paper's stage II, and DDIM beside ancestral sampling.

Both start from a run on Colored-MNIST at 99.5%, where run_all.sh leaves it.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import data
import ddpm
import gan
import metrics
from tools.benchmarks.timing import not_measured, seconds, show

TARGET, EVERY = 0.926, 50  # the paper's minority correctness, and the steps between looks at ours


def run_folder(family: Any, variant: str, args: argparse.Namespace) -> Path:
    s = family.preset(args.preset, "cmnist")
    return family.default_folder(replace(s, corr=0.995, variant=variant))


def judge_for(args: argparse.Namespace) -> metrics.Judge:
    dataset = data.load("cmnist", 0.995, 0, args.data_dir, demo=args.preset == "demo")
    return metrics.Judge(dataset, args.data_dir, args.device)


def correctness(model: Any, judge: metrics.Judge, per_pair: int) -> float:
    labels = metrics.every_pair(judge.dataset, per_pair)
    minority = labels[~judge.layout.is_majority(labels)]
    samples = metrics.generate(model.sample, minority, 0, judge.device)
    return judge.correctness(samples)["correctness"]


def time_to_target(model: Any, judge: metrics.Judge) -> tuple[float, bool]:
    """Stage II's seconds until it first reaches the target or ends, and whether it reached it."""
    stage, took = model.stages(judge.dataset.train)[1], 0.0
    optimisers = stage.begin()
    for i in range(stage.steps):
        torch.manual_seed(hash((model.s.seed, model.s.steps1 + i)))
        took += seconds(partial(stage.step, optimisers, i, model.s), judge.device)
        if (i + 1) % EVERY == 0 and correctness(model, judge, per_pair=10) >= TARGET:
            return took, True
    return took, False


def plus(args: argparse.Namespace) -> None:
    what, run = f"Time to {TARGET} with plus: the paper variant", run_folder(gan, "paper", args)
    if not (run / "results.json").exists():
        return not_measured(what, f"it needs {run}")
    judge, s, times = judge_for(args), gan.Settings(**gan.load_checkpoint(run)["settings"]), []
    stage1 = gan.load_stage1(run, s, judge.layout)
    for settings in s, replace(s, variant="plus"):
        torch.manual_seed(s.seed)
        model = gan.build(judge.layout, settings)
        model.to(args.device).to(memory_format=torch.channels_last)
        model.load_state_dict(model.state_dict() | stage1["weights"])
        times.append(time_to_target(model, judge))
    (theirs, they_reach_it), (ours, we_reach_it) = times
    if not we_reach_it:
        return not_measured(what, "plus does not reach it")
    if not they_reach_it:
        print("The paper variant never reaches it, so these two ratios are lower bounds.")
    show(what, theirs, ours)
    show("  with stage I counted in", theirs + stage1["seconds"], ours + stage1["seconds"])


def ddim(args: argparse.Namespace) -> None:
    """On plus, since the paper variant copies its training images at this strength."""
    what, run = "DDIM: 1,000 ancestral steps", run_folder(ddpm, "plus", args)
    if not (run / "results.json").exists():
        return not_measured(what, f"it needs {run}")
    judge, state, times, scores = judge_for(args), ddpm.load_checkpoint(run), [], list[float]()
    s = ddpm.Settings(**state["settings"])
    for steps in ddpm.T, min(s.sample_steps, 40):
        model = ddpm.build(judge.layout, replace(s, sample_steps=steps))
        model.to(args.device).to(memory_format=torch.channels_last).eval()
        model.load_state_dict(state["weights"])
        score = partial(correctness, model, judge, args.per_pair)
        times.append(seconds(lambda: scores.append(score()), args.device))  # noqa: B023
    show(what, times[0], times[1])
    print(
        f"  correctness of {90 * args.per_pair} minority samples: {scores[0]:.3f}, {scores[1]:.3f}"
    )
