"""Are a run's samples any use? Train a classifier of x1 with and without them.

python -m tools.downstream RUN
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if not __package__:  # started as a file, so the clone is not on the path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import baselines
import data
import metrics
from data import Dataset, Layout, Split

BATCH = 128


def even(layout: Layout, split: Split) -> Tensor:
    """Each image's chance, if every pair is to come up equally often."""
    return 1 / layout.counts(split)[split.x1, split.x2]


def training_sets(dataset: Dataset, samples: Split) -> dict[str, tuple[Split, Tensor]]:
    """The three ways: the images, and the chance with which each is drawn."""
    layout, train = dataset.layout, dataset.train
    both = replace(train, extra=train.extra[:, :0]).join(samples)  # samples keep no end points
    return {
        "biased": (train, torch.ones(len(train))),
        "re-weighted": (train, even(layout, train)),
        "with samples": (both, even(layout, both)),
    }


def fit(net: nn.Module, split: Split, chance: Tensor, steps: int, device: torch.device) -> None:
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for rows in chance.multinomial(steps * BATCH, replacement=True).split(BATCH):
        batch = split[rows].to(device)
        optimiser.zero_grad()
        F.cross_entropy(net(data.to_float(batch.images)), batch.x1).backward()
        optimiser.step()
        schedule.step()


@torch.no_grad()
def accuracy(net: nn.Module, dataset: Dataset, device: torch.device) -> metrics.Scores:
    """On held-out real images: the mean over the pairs that have enough of them, and the worst."""
    layout, real = dataset.layout, dataset.held_out
    counts = layout.counts(real)
    if not (enough := counts >= metrics.MIN_JUDGED).any():
        return {"mean": None, "worst": None}
    named = [net(data.to_float(y.to(device))).argmax(1).cpu() for y in real.images.split(500)]
    by_pair = (layout.counts(real[torch.cat(named) == real.x1]) / counts)[enough]
    return {"mean": float(by_pair.mean()), "worst": float(by_pair.min())}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a classifier with a run's samples.")
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run, which gains a downstream.json")
    add("--steps", default=1500, type=data.whole_number(10, 100_000), help="default: 1500")
    add("--device", default="auto", type=metrics.parse_device, help="default: cuda if found")
    data.add_data_dir(parser)
    args = parser.parse_args(argv)

    results = metrics.load_results(args.run)
    dataset = metrics.dataset_of(args.run, results, args.data_dir)
    samples = data.load_npz(args.run / "samples.npz", dataset.layout)
    print(f"{'accuracy on x1':16}{'mean':>14}{'worst pair':>14}")
    scores = {}
    for name, (split, chance) in training_sets(dataset, samples).items():
        torch.manual_seed(results["settings"]["seed"])  # all three start from the same weights
        net = baselines.Classifiers(dataset.layout).x1.to(args.device)
        fit(net, split, chance, args.steps, args.device)
        scores[name] = accuracy(net, dataset, args.device)
        cells = ("not measured" if v is None else f"{v:.3f}" for v in scores[name].values())
        print(f"{name:16}" + "".join(f"{cell:>14}" for cell in cells), flush=True)
    about = {
        "settings": results["settings"],
        "steps": args.steps,
        **metrics.provenance(args.device),
    }
    metrics.save_results(args.run / "downstream.json", about | {"accuracy": scores})


if __name__ == "__main__":
    metrics.exit_on_error(main)
