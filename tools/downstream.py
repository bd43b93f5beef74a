"""Are a run's samples any use? Train a classifier of x1 with and without them.

python -m tools.downstream RUN
"""

import argparse
from pathlib import Path

import data
import metrics
from beyond import verdict
from support import devices, runs
from support.errors import InputError, own_command
from support.script import provenance


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a classifier with a run's samples.")
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run, which gains a downstream.json")
    add("--steps", default=1500, type=int, help="default: 1500")
    add("--dro", type=float, metavar="DECAY", help="add group DRO, with this weight decay")
    args = devices.parse_with_machine(parser, argv)
    if not (10 <= args.steps <= 100_000 and 0 <= (args.dro or 0) <= 100):
        raise InputError("give --steps from 10 to 100,000, and --dro from 0 to 100.")

    results = runs.load_results(args.run)
    s, dataset = results["settings"], metrics.TASK.dataset_of(args.run, results, args.data_dir)
    # An editor's samples.npz comes from held-out images, on which nothing may train.
    name = "training-edits.npz" if s.get("model") == "edit" else "samples.npz"
    samples = data.load_samples(args.run / name, dataset.layout)
    tried = verdict.try_downstream(
        dataset, samples, s["seed"], args.device, args.data_dir, steps=args.steps, dro=args.dro
    )
    made = provenance(args.device, own_command("tools.downstream", argv))
    record = {"format": results["format"], "settings": s} | made | tried
    print(verdict.table(verdict.save(args.run, record)))


if __name__ == "__main__":
    metrics.exit_on_error(main)
