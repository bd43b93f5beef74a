"""Train a built-in set's oracle, and keep it in half precision. assets/oracles is made so.

python -m tools.oracles ccifar
"""

import argparse
from pathlib import Path

import data
import metrics
from support import devices, files, oracles
from support.errors import as_typed
from support.script import provenance
from support.settings import Choice

import torch

SETS = "cmnist", "mnistcorr", "ccifar"  # CelebA may not be passed on


def bundle(name: str, data_dir: Path, device: torch.device) -> None:
    dataset = data.load(Choice(dataset=name), data_dir)
    weights = metrics.trained_oracle(dataset, data_dir, device)
    weights = {key: w.half() if w.is_floating_point() else w for key, w in weights.items()}
    oracle = metrics.Oracle(dataset.layout)
    oracle.load_state_dict(weights)
    stored = {
        "purpose": oracles.purpose(dataset, metrics.oracle_recipe(dataset)),
        "x1": dataset.layout.attributes[0],
        "source": dataset.layout.source,
        "accuracy": oracles.accuracy(oracle, dataset),  # of the rounded weights
        "weights": weights,
    }
    oracles.FOLDER.mkdir(exist_ok=True)
    path = oracles.FOLDER / f"{name}.pt"
    files.save_tensors(path, stored | provenance(device, as_typed("tools.oracles", name)))
    print(f"Wrote {path}, which names {stored['accuracy']:.3f} of the held-out images it tried")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Replace the bundled oracles.")
    parser.add_argument("datasets", nargs="+", choices=SETS)
    args = devices.parse_with_machine(parser, argv)
    for name in args.datasets:
        bundle(name, args.data_dir, args.device)


if __name__ == "__main__":
    metrics.exit_on_error(main)
