"""What a finished run leaves: its samples, its picture and its scores."""

import json
import math
import platform
import shlex
import sys
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import torch
import torchvision

import data
from data import Dataset, InputError, Split
from records.formats import save_results
from records.grid import save_grid
from scoring import downstream
from scoring.judge import Classifier, Judge, accuracy
from scoring.samples import Sampler, draw_cells, every_pair, generate
from scoring.tables import Scores

COMMAND: ContextVar[list[str]] = ContextVar("COMMAND")  # for a run that no shell started


def evaluate(
    sampler: Sampler,
    judge: Judge,
    run: Path,
    settings: Scores,
    seconds: float,
    classify: Classifier | None = None,
    samples: Split | None = None,
) -> Scores:
    """Write samples.npz, grid.png and, last, the results.json that marks the run as finished.

    The editor brings its own samples. Otherwise every pair gets equally many, rounded up.
    """
    dataset, device, seed = judge.dataset, judge.device, settings["seed"]
    if samples is None:
        times = math.ceil(settings["samples"] / (judge.layout.n1 * judge.layout.n2))
        samples = generate(sampler, every_pair(dataset, times), seed, device)
    data.save_npz(run / "samples.npz", samples)
    save_grid(run / "grid.png", draw_cells(sampler, dataset, seed, device), judge.layout)
    results = {"settings": settings, **provenance(device), "seconds": round(seconds, 1)}
    results["drawn"] = len(samples)
    if classify:
        results["classifiers"] = accuracy(classify, judge)
    results |= judge.score(samples)
    if settings.get("dataset", "cmnist") not in data.DATASETS:  # its oracle is as biased as it is
        try_downstream(run, settings, dataset, device)
    return save_results(run / "results.json", results)


def try_downstream(
    run: Path,
    settings: Scores,
    dataset: Dataset,
    device: torch.device,
    steps: int | None = None,
    dro: float | None = None,
) -> Scores:
    """Write downstream.json. Unless `steps` are given, a test that cannot tell is not trained."""
    n, scores = downstream.smallest_pair(dataset), {}
    if steps or n >= downstream.TOO_FEW:
        steps = steps or min(max(len(dataset.train) // 3, 300), 1500)  # some twenty passes
        # An editor's samples.npz comes from held-out images, on which nothing may train.
        name = "training-edits.npz" if settings.get("model") == "edit" else "samples.npz"
        samples = data.load_npz(run / name, dataset.layout)
        scores = downstream.compare(dataset, samples, steps, settings["seed"], device, dro)
    record = {"settings": settings, "steps": steps, "dro": dro, **provenance(device)}
    record |= {"accuracy": scores, "verdict": downstream.verdict(scores, n)}
    return save_results(run / "downstream.json", record)


def recorded_verdict(run: Path) -> str:
    """Whether the run's images helped a classifier, as far as anyone has tried."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # none, or one from before verdicts
        return downstream.table(json.loads((run / "downstream.json").read_bytes()))
    command = shlex.join(["python", "-m", "tools.downstream", str(run)])
    return f"There is no verdict on whether these images help a classifier. For one, run: {command}"


def provenance(device: torch.device) -> Scores:
    script = Path(sys.argv[0])
    typed = [script.name, *sys.argv[1:]]
    if script.parent.name in ("beyond", "tools"):
        typed[:1] = ["-m", f"{script.parent.name}.{script.stem}"]
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    hardware = "Apple GPU (MPS)" if device.type == "mps" else cpu
    return {
        "command": shlex.join(["python", *COMMAND.get(typed)]),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": torchvision.__version__,
        },
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
    }


def dataset_of(run: Path, results: Scores, data_dir: Path) -> Dataset:
    """The set that a finished run was trained on."""
    dataset = data.from_settings(results["settings"], data_dir)
    if results.get("source", dataset.layout.source) != dataset.layout.source:
        raise InputError(f"the images or labels have changed since {run}. Restore them.")
    return dataset
