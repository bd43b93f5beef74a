"""What each stage costs on Colored-MNIST at 98%: parameters (Table 11) and time (Table 13).

python -m tools.bench --preset paper
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import baselines
import data
import metrics
from data import InputError

BATCH = 32  # Table 13's


def parameters(net: nn.Module) -> int:
    """Those that are trained, so not the GAN's average of them."""
    return sum(w.numel() for name, w in net.named_parameters() if "G_ema" not in name)


def seconds_per_step(stages: list[Any], s: Any, steps: int, device: torch.device) -> list[float]:
    """The median of five rounds. The stages take turns, so a busy spell slows them all alike."""
    rounds = []
    for _ in range(5):
        times = []
        for stage in stages:
            optimisers = stage.begin()
            stage.step(optimisers, 1, s)  # not timed: it allocates Adam's state
            wait_for(device)
            began = time.perf_counter()
            for i in range(steps):
                stage.step(optimisers, 2 + i, s)
            wait_for(device)
            times.append((time.perf_counter() - began) / steps)
        rounds.append(times)
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure what each stage costs beside naive.")
    add = parser.add_argument
    add("--preset", default="small", choices=("demo", "small", "paper"), help="default: small")
    add("--steps", default=10, type=data.whole_number(1), help="timed in each round (default: 10)")
    add("--device", default="auto", type=metrics.parse_device, help="default: cuda if found")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    dataset = data.load("cmnist", 0.98, demo=args.preset == "demo")
    layout, train = dataset.layout, dataset.train
    majority = int(layout.is_majority(train).sum())
    names = ("naive", "reweight", "stage I", "stage II")
    images = (len(train), len(train), majority, len(train) - majority)  # in one epoch
    print(f"The {args.preset} preset on {metrics.provenance(args.device)['hardware']}")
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


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
