"""What a finished run leaves: its samples, its picture and its scores."""

import math
import platform
import shlex
import sys
from pathlib import Path

import torch
import torchvision

import data
from data import Dataset, InputError
from records.formats import save_results
from records.grid import save_grid
from scoring.judge import Classifier, Judge, accuracy
from scoring.samples import Sampler, draw_cells, every_pair, generate
from scoring.tables import Scores


def evaluate(
    sampler: Sampler,
    judge: Judge,
    run: Path,
    settings: Scores,
    seconds: float,
    classify: Classifier | None = None,
) -> Scores:
    """Write samples.npz, grid.png and, last, the results.json that marks the run as finished."""
    dataset, device, seed = judge.dataset, judge.device, settings["seed"]
    times = math.ceil(settings["samples"] / (judge.layout.n1 * judge.layout.n2))
    samples = generate(sampler, every_pair(dataset, times), seed, device)
    data.save_npz(run / "samples.npz", samples)
    save_grid(run / "grid.png", draw_cells(sampler, dataset, seed, device), judge.layout)
    results = {"settings": settings, **provenance(device), "seconds": round(seconds, 1)}
    if classify:
        results["classifiers"] = accuracy(classify, judge)
    return save_results(run / "results.json", results | judge.score(samples))


def provenance(device: torch.device) -> Scores:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "command": shlex.join(["python", Path(sys.argv[0]).name, *sys.argv[1:]]),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": torchvision.__version__,
        },
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
    }


def dataset_of(run: Path, results: Scores, data_dir: Path) -> Dataset:
    """The set that a finished run was trained on."""
    dataset = data.from_settings(results["settings"], data_dir)
    if results.get("source", dataset.layout.source) != dataset.layout.source:
        raise InputError(f"the images or labels have changed since {run}. Restore them.")
    return dataset
