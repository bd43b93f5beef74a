"""What training costs: each stage beside naive, our loop beside a plain one, and a whole run."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.utils.flop_counter import FlopCounterMode

import baselines
import data
from data import Layout, Split
from records import capture
from tools.benchmarks.rehearsal import SHAPES, PlainLoop, Rehearsal, made_up, rehearse
from tools.benchmarks.timing import not_measured, show

ROUNDS, WARM_UP = 3, 1
BATCH = 32  # Table 13's


def in_turns(
    trials: list[tuple[Any, Callable[[], Rehearsal]]], layout: Layout, images: Split
) -> list[Rehearsal]:
    """Each pair of settings and notebook, with its median times. A busy spell slows all alike."""
    runs: list[list[Rehearsal]] = [[] for _ in trials]
    for _ in range(ROUNDS):
        for (s, notebook), own in zip(trials, runs, strict=True):
            own.append(notebook())
            rehearse(layout, images, s, own[-1])
    for own in runs:
        for stage in own[0].seconds:
            own[0].seconds[stage] = statistics.median(run.seconds[stage] for run in own)
    return [own[0] for own in runs]


def steps(args: argparse.Namespace) -> None:
    dataset = data.load("cmnist", 0.98, 0, args.data_dir, demo=args.preset == "demo")
    layout, train, device = dataset.layout, dataset.train, args.device
    majority = train[layout.is_majority(train)]
    for name, family in baselines.FAMILIES.items():
        s = replace(family.preset(args.preset, "cmnist"), steps2=0)
        notebooks: list[Callable[[], Rehearsal]] = [
            partial(PlainLoop, device, args.steps, WARM_UP, majority),
            partial(Rehearsal, device, args.steps, WARM_UP),
        ]
        if device.type == "cuda":
            notebooks.append(partial(Rehearsal, device, args.steps, capture.WARM_UP + 1, True))
        theirs, *ours = in_turns([(s, notebook) for notebook in notebooks], layout, train)
        for flag, run in zip(("", ", --compile"), ours, strict=False):
            show(
                f"{name} step on {device}{flag}: a plain loop",
                theirs.seconds["I"],
                run.seconds["I"],
            )
    if device.type != "cuda":
        not_measured("Steps on a GPU, with and without --compile", "no CUDA device in use")


def stages(args: argparse.Namespace) -> None:
    """Parameters (Table 11) and time (Table 13), on Colored-MNIST at 98%."""
    dataset = data.load("cmnist", 0.98, 0, args.data_dir, demo=args.preset == "demo")
    layout, train = dataset.layout, dataset.train
    majority = int(layout.is_majority(train).sum())
    notebook = partial(Rehearsal, args.device, args.steps, WARM_UP)
    print(f"{'':14}{'parameters':>12}{'s a step':>12}{'s an epoch':>12}{'to naive':>12}")
    for model, family in baselines.FAMILIES.items():
        s = replace(family.preset(args.preset, "cmnist"), batch1=BATCH, batch2=BATCH)
        trials: Any = [(replace(s, method=m), notebook) for m in ("naive", "reweight", "proregen")]
        naive, reweight, ours = in_turns(trials, layout, train)
        for name, run, stage, images in (
            ("naive", naive, "I", len(train)),
            ("reweight", reweight, "I", len(train)),
            ("stage I", ours, "I", majority),
            ("stage II", ours, "II", len(train) - majority),
        ):
            step = run.seconds[stage]
            epoch, naive_epoch = step * images / BATCH, naive.seconds["I"] * len(train) / BATCH
            print(
                f"{model:5}{name:9}{run.parameters[stage]:12,}{step:12.4f}"
                f"{epoch:12.1f}{epoch / naive_epoch:12.3f}",
                flush=True,
            )


class Arithmetic(Rehearsal):
    """It counts the operations of a whole run from one step of each stage."""

    flop = 0

    def steps(self, stage: str, n: int, *optimisers: Optimizer) -> Iterator[int]:
        with FlopCounterMode(display=False) as counter:
            yield from super().steps(stage, n, *optimisers)
        self.flop += n * counter.get_total_flops()


def operations(args: argparse.Namespace) -> None:
    """The arithmetic in one ProReGen run. It is counted on the meta device, so it needs no data."""
    print(f"{'':16}{'steps':>12}{'TFLOP: training':>18}{'sampling':>12}")
    for dataset in SHAPES:
        layout, train = made_up(dataset)
        for name, family in baselines.FAMILIES.items():
            s = family.preset(args.preset, dataset)
            passes = getattr(s, "sample_steps", 1)  # one of a diffusion model's is counted
            s = replace(s, sample_steps=1) if passes > 1 else s
            run = Arithmetic("meta", 1)
            model = rehearse(layout, train, s, run).eval().requires_grad_(False)
            with FlopCounterMode(display=False) as counter:
                model.sample(train[:1].to("meta"))
            training, sampling = run.flop, s.samples * passes * counter.get_total_flops()
            print(
                f"{dataset:11}{name:5}{s.steps1 + s.steps2:12,}"
                f"{training / 1e12:18,.0f}{sampling / 1e12:12,.1f}"
            )
