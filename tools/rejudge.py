"""How far does a run's correctness depend on its judge? Ask an oracle of another design and seed.

python -m tools.rejudge RUN ...
"""

import argparse
from pathlib import Path

import data
import metrics
from support import devices, runs
from support.errors import InputError, as_typed
from support.script import provenance

import torch

FILE = "second-oracle.json"


def rejudge(run: Path, data_dir: Path, device: torch.device) -> runs.Record:
    """The second oracle's correctness for each group that the run scored, and for real images."""
    results = runs.load_results(run)
    dataset = metrics.TASK.dataset_of(run, results, data_dir)
    samples, layout = data.load_samples(run / "samples.npz", dataset.layout), dataset.layout
    judge = metrics.Judge(dataset, data_dir, device)
    judge.oracle = metrics.load_oracle(dataset, data_dir, device, second=True)
    is_seen = layout.counts(dataset.train) > 0

    def of_group(split: data.Split, group: str) -> runs.Record:
        is_in_group = layout.is_majority(split) == (group == "majority")
        return judge.correctness(split[is_in_group & is_seen[split.x1, split.x2]])

    scores = {
        group: of_group(samples, group) | {"real": of_group(dataset.held_out, group)}
        for group in ("majority", "minority")
        if results[group] and results[group]["real"]["correctness"] is not None
    }
    for group, second in scores.items():
        first, real = results[group]["correctness"], second["real"]["correctness"]
        print(
            f"{run}, {group}: {second['correctness']:.3f}, where the first oracle gave "
            f"{first:.3f} (real images: {real:.3f})"
        )
    if not scores:
        raise InputError(f"{run} has too few held-out images to try an oracle on.")
    record = {key: results[key] for key in ("format", "settings")} | scores
    record |= provenance(device, as_typed("tools.rejudge", run))
    return runs.save_results(run / FILE, record)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Score finished runs with a second oracle.")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help=f"each gains a {FILE}")
    args = devices.parse_with_machine(parser, argv)
    for run in args.runs:
        rejudge(run, args.data_dir, args.device)


if __name__ == "__main__":
    metrics.exit_on_error(main)
