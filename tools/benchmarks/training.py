"""What training costs: each stage beside naive, our loop beside a plain one, and a whole run."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import baselines
import data
from data import Layout, Split
from tools.benchmarks.timing import in_turns, not_measured, show

BATCH = 32  # Table 13's
SHAPES = {  # values of each attribute, channels, pixels and Layout.n_extra
    "cmnist": (10, 3, 28, 0),
    "mnistcorr": (2, 1, 28, 4),
    "ccifar": (5, 3, 32, 0),
    "celeba": (2, 3, 64, 0),
}


def parameters(net: nn.Module) -> int:
    """Those that are trained, so not the GAN's average of them."""
    return sum(w.numel() for name, w in net.named_parameters() if "G_ema" not in name)


def our_loop(stage: Any, s: Any, steps: int) -> Callable[[], None]:
    optimisers = stage.begin()

    def loop() -> None:
        for i in range(steps):
            torch.manual_seed(i)
            stage.step(optimisers, 1 + i, s)

    loop()  # not timed: it allocates Adam's state, and compiles
    return loop


def plain_loop(stage: Any, s: Any, steps: int, train: Split) -> Callable[[], None]:
    """The same step, with batches from a DataLoader, Adam as it comes, and each loss read back."""
    device = next(stage.model.parameters()).device
    loader = DataLoader(TensorDataset(*vars(train).values()), s.batch1, True, drop_last=True)

    def batches() -> Iterator[Split]:
        while True:
            yield from (Split(*columns).to(device) for columns in loader)

    stage = replace(stage, draw=batches().__next__)
    optimisers = [torch.optim.Adam(o.param_groups[0]["params"]) for o in stage.begin()]

    def loop() -> None:
        for i in range(steps):
            for loss in stage.step(optimisers, 1 + i, s).values():
                loss.item()

    loop()
    return loop


def steps(args: argparse.Namespace) -> None:
    dataset = data.load("cmnist", 0.98, 0, args.data_dir, demo=args.preset == "demo")
    layout, train, on_gpu = dataset.layout, dataset.train, args.device.type == "cuda"
    for name, family in baselines.FAMILIES.items():
        s = family.preset(args.preset, "cmnist")
        plain, ours, compiled = (family.ProReGen(layout, s).to(args.device) for _ in range(3))
        family.compile_networks(compiled)
        loops = [
            plain_loop(plain.stages(train)[0], s, args.steps, train[layout.is_majority(train)])
        ]
        for model in [ours, compiled] if on_gpu else [ours]:
            stage = model.to(memory_format=torch.channels_last).stages(train)[0]
            loops.append(our_loop(stage, s, args.steps))
        theirs, *times = (t / args.steps for t in in_turns(loops, args.device))
        for flag, time in zip(("", ", --compile"), times, strict=False):
            show(f"{name} step on {args.device}{flag}: a plain loop", theirs, time)
    if not on_gpu:
        not_measured("Steps on a GPU, with and without --compile", "no CUDA device in use")


def seconds_per_step(stages: list[Any], s: Any, steps: int, device: torch.device) -> list[float]:
    """Stages may share a model, so each begins anew, and freezes the rest, when its turn comes."""

    def loop(stage: Any, optimisers: list[torch.optim.Adam]) -> None:
        stage.begin()
        for i in range(steps):
            stage.step(optimisers, 1 + i, s)

    loops = [partial(loop, stage, stage.begin()) for stage in stages]
    return [time / steps for time in in_turns(loops, device)]  # a median, so warming up is left out


def stages(args: argparse.Namespace) -> None:
    """Parameters (Table 11) and time (Table 13), on Colored-MNIST at 98%."""
    dataset = data.load("cmnist", 0.98, 0, args.data_dir, demo=args.preset == "demo")
    layout, train = dataset.layout, dataset.train
    majority = int(layout.is_majority(train).sum())
    names = ("naive", "reweight", "stage I", "stage II")
    images = (len(train), len(train), majority, len(train) - majority)  # in one epoch
    print(f"{'':14}{'parameters':>12}{'s a step':>12}{'s an epoch':>12}{'to naive':>12}")
    for model, family in baselines.FAMILIES.items():
        s = replace(family.preset(args.preset, "cmnist"), batch1=BATCH, batch2=BATCH)
        makers: list[Any] = [baselines.Naive, baselines.Reweighted, family.ProReGen]
        nets = (m(layout, s).to(args.device, memory_format=torch.channels_last) for m in makers)
        stages = [stage for net in nets for stage in net.stages(train)]
        times = seconds_per_step(stages, s, args.steps, args.device)
        for name, stage, step, n in zip(names, stages, times, images, strict=True):
            print(
                f"{model:5}{name:9}{parameters(stage.learner):12,}{step:12.4f}"
                f"{step * n / BATCH:12.1f}{step * n / (times[0] * len(train)):12.3f}",
                flush=True,
            )


def flop(work: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def operations(args: argparse.Namespace) -> None:
    """The arithmetic in one ProReGen run. It is counted on the meta device, so it needs no data."""
    print(f"{'':16}{'steps':>12}{'TFLOP: training':>18}{'sampling':>12}")
    for dataset, (n, *shape) in SHAPES.items():
        names = tuple(map(str, range(n)))
        layout = Layout(("x1", "x2"), names, names, tuple(range(n)), shape[0], shape[1], shape[2])
        images = torch.zeros(n * n, layout.channels, layout.size, layout.size, dtype=torch.uint8)
        train = Split(**vars(data.asking_for(layout, torch.arange(n * n))), images=images)
        for name, family in baselines.FAMILIES.items():
            s = family.preset(args.preset, dataset)
            passes = getattr(s, "sample_steps", 1)  # one of a diffusion model's is counted
            s = replace(s, sample_steps=1) if passes > 1 else s
            model = family.ProReGen(layout, s).to("meta")
            training = sum(
                stage.steps * flop(partial(stage.step, stage.begin(), 1, s))
                for stage in model.stages(train)
            )
            model.eval().requires_grad_(False)
            sampling = s.samples * passes * flop(partial(model.sample, train[:1].to("meta")))
            print(
                f"{dataset:11}{name:5}{s.steps1 + s.steps2:12,}"
                f"{training / 1e12:18,.0f}{sampling / 1e12:12,.1f}"
            )
