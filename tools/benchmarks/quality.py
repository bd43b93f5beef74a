"""Time to the same quality: plus beside the paper's stage II, and DDIM beside ancestral sampling.

Both start from a run on Colored-MNIST at 99.5%, where run_all.sh leaves it.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

import data
import ddpm
import metrics
from beyond import variants
from beyond.plus import adapted
from records.command import stage_one_of
from records.run import place
from tools import models
from tools.benchmarks.rehearsal import Rehearsal
from tools.benchmarks.timing import not_measured, seconds, show

TARGET, EVERY = 0.926, 50  # the paper's minority correctness, and the steps between looks at ours


def run_folder(model: str, variant: str, args: argparse.Namespace) -> Path:
    flags = f"--preset {args.preset} --corr 0.995 --variant {variant} --device cpu"
    return variants.read(model, flags.split()).folder


def judge_for(args: argparse.Namespace) -> metrics.Judge:
    dataset = data.load("cmnist", 0.995, 0, args.data_dir, demo=args.preset == "demo")
    return metrics.Judge(dataset, args.data_dir, args.device)


def correctness(model: Any, judge: metrics.Judge, per_pair: int) -> float:
    labels = metrics.every_pair(judge.dataset, per_pair)
    minority = labels[~judge.layout.is_majority(labels)]
    samples = metrics.generate(model.sample, minority, 0, judge.device)
    return judge.correctness(samples)["correctness"]


class Race(Rehearsal):
    """Stage II alone, until it first reaches the target or ends. Its looks are not timed."""

    model: Any

    def __init__(self, model: Any, judge: metrics.Judge) -> None:
        super().__init__(judge.device, 0)
        self.model, self.judge, self.took, self.reached = model, judge, 0.0, False

    def steps(self, stage: str, n: int, *optimisers: Optimizer) -> Iterator[int]:
        for i in range(n if stage == "II" else 0):
            torch.manual_seed(hash((self.model.s.seed, self.model.s.steps1 + i)))
            began = self.now()
            yield i
            self.took += self.now() - began
            if (i + 1) % EVERY == 0 and correctness(self.model, self.judge, 10) >= TARGET:
                self.reached = True
                return


def plus(args: argparse.Namespace) -> None:
    what, run = f"Time to {TARGET} with plus: the paper variant", run_folder("gan", "paper", args)
    if not (run / "results.json").exists():
        return not_measured(what, f"it needs {run}")
    judge, state, times = judge_for(args), metrics.load_checkpoint(run), []
    s = models.settings_of(state["settings"])
    stage1 = stage_one_of(run, state, s.steps1)
    for settings in s, adapted(s):
        torch.manual_seed(s.seed)
        model, train = models.build(judge.layout, settings)
        place(model, args.device, stage1["weights"])
        train(judge.dataset.train, race := Race(model, judge))
        times.append((race.took, race.reached))
    (theirs, they_reach_it), (ours, we_reach_it) = times
    if not we_reach_it:
        return not_measured(what, "plus does not reach it")
    if not they_reach_it:
        print("The paper variant never reaches it, so these two ratios are lower bounds.")
    show(what, theirs, ours)
    show("  with stage I counted in", theirs + stage1["seconds"], ours + stage1["seconds"])


def ddim(args: argparse.Namespace) -> None:
    """On plus, since the paper variant copies its training images at this strength."""
    what, run = "DDIM: 1,000 ancestral steps", run_folder("ddpm", "plus", args)
    if not (run / "results.json").exists():
        return not_measured(what, f"it needs {run}")
    judge, state, times, scores = judge_for(args), metrics.load_checkpoint(run), [], list[float]()
    s = ddpm.Settings(**state["settings"])
    for steps in ddpm.T, min(s.sample_steps, 40):
        model, _ = models.build(judge.layout, replace(s, sample_steps=steps))
        place(model.eval(), args.device, state["weights"])
        score = partial(correctness, model, judge, args.per_pair)
        times.append(seconds(lambda: scores.append(score()), args.device))  # noqa: B023
    show(what, times[0], times[1])
    print(
        f"  correctness of {90 * args.per_pair} minority samples: {scores[0]:.3f}, {scores[1]:.3f}"
    )
