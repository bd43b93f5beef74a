"""Are a run's samples any use? Train a classifier of x1 with and without them.

python -m tools.downstream RUN
"""

import argparse
import sys
from pathlib import Path

if not __package__:  # started as a file, so the clone is not on the path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data
import metrics
from records.results import try_downstream
from scoring.downstream import BATCH, accuracy, even, fit, table, training_sets  # noqa: F401


def weight_decay(text: str) -> float:
    if not 0 <= float(text) <= 100:
        raise argparse.ArgumentTypeError(f"give a number from 0 to 100, not {text}")
    return float(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a classifier with a run's samples.")
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run, which gains a downstream.json")
    add("--steps", default=1500, type=data.whole_number(10, 100_000), help="default: 1500")
    add("--dro", type=weight_decay, metavar="DECAY", help="add group DRO, with this weight decay")
    add("--device", default="auto", type=metrics.parse_device, help="default: a GPU if found")
    data.add_data_dir(parser)
    args = parser.parse_args(argv)

    results = metrics.load_results(args.run)
    dataset = metrics.dataset_of(args.run, results, args.data_dir)
    print(
        table(
            try_downstream(
                args.run, results["settings"], dataset, args.device, args.steps, args.dro
            )
        )
    )


if __name__ == "__main__":
    metrics.exit_on_error(main)
