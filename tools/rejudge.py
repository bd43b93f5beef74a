"""How far does a run's correctness depend on its judge? Ask an oracle of another design and seed.

python -m tools.rejudge RUN ...
"""

import argparse
import sys
from pathlib import Path

import torch

if not __package__:  # started as a file, so the clone is not on the path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data
import metrics
from metrics import Scores
from records.results import provenance
from scoring.oracle import load_oracle

FILE = "second-oracle.json"


def rejudge(run: Path, data_dir: Path, device: torch.device) -> Scores:
    """The second oracle's correctness for each group that the run scored, and for real images."""
    results = metrics.load_results(run)
    dataset = metrics.dataset_of(run, results, data_dir)
    samples, layout = data.load_npz(run / "samples.npz", dataset.layout), dataset.layout
    judge = metrics.Judge(dataset, data_dir, device)
    judge.oracle = load_oracle(dataset, data_dir, device, second=True)
    is_seen = layout.counts(dataset.train) > 0

    def of_group(split: data.Split, group: str) -> Scores:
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
        raise data.InputError(f"{run} has too few held-out images to try an oracle on.")
    record = {"settings": results["settings"], **provenance(device), **scores}
    return metrics.save_results(run / FILE, record)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Score finished runs with a second oracle.")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help=f"each gains a {FILE}")
    add("--device", default="auto", type=metrics.parse_device, help="default: a GPU if found")
    data.add_data_dir(parser)
    args = parser.parse_args(argv)
    for run in args.runs:
        rejudge(run, args.data_dir, args.device)


if __name__ == "__main__":
    metrics.exit_on_error(main)
