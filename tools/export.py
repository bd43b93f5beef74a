"""A finished run, cut down to what sampling needs, in half precision. assets/pretrained is made so.

python -m tools.export RUN --out assets/pretrained/gan
"""

import argparse
import re
import shlex
from pathlib import Path

import metrics
from beyond import verdict
from support import commands, devices, files, runs, show
from support.errors import InputError, as_typed
from support.script import provenance
from tools import scripts
from tools.rows import FAMILIES

import torch


def without_paths(record: runs.Record) -> runs.Record:
    """An export is for passing on, so it keeps only the last part of a path."""
    s = record.get("settings", {})
    record = record | {
        "settings": s | {k: Path(s[k]).name for k in ("dataset", "labels") if s.get(k)}
    }
    if "command" in record:
        words = shlex.split(record["command"])
        record["command"] = shlex.join(re.sub(r"[^=]*[/\\](?=.)", "", word) for word in words)
    return record


def is_for_training(weight: str, model: str) -> bool:
    """E_res and D_res are kept: they are small, and tools.explain shows what they do."""
    return weight.startswith(
        {"vae": ("mjr.E.",), "gan": ("mjr.G.", "mjr.D.", "res.G.")}.get(model, ())
    )


def export(run: Path, out: Path, own: Path | None, device: torch.device, data_dir: Path) -> None:
    results, state = runs.load_results(run), runs.load_checkpoint(run)
    script = scripts.of_run(state, own)
    s = commands.settings_from(script.preset("small", "cmnist"), state["settings"])
    if not any(name.startswith("res.") for name in state["weights"]) or s.model not in FAMILIES:
        raise InputError(f"{run} is a {s.method} {s.model} run. Give one that has two stages.")
    dataset, tried = metrics.TASK.dataset_of(run, results, data_dir), verdict.load(run)
    weights = {
        name: w.half() if w.is_floating_point() else w
        for name, w in state["weights"].items()
        if own or not is_for_training(name, s.model)  # another script may sample with any of them
    }
    small = {"weights": weights, "log": [], "only_samples": True}
    model = script.model(dataset.layout, s, state | small, device).eval()

    # The scores are those of the rounded weights.
    labels = dataset.layout.every_pair(-(-s.samples // (dataset.layout.n1 * dataset.layout.n2)))
    samples = metrics.generate(model.sample, labels, s.seed, device)
    results |= metrics.Judge(dataset, data_dir, device, s.features, s.preset).score(samples)
    results["scored"] = provenance(device, as_typed("tools.export", "RUN"))
    keys = "settings", "script", "code", "layout", "step", "seconds"
    kept = {key: state.get(key) for key in keys} | {"format": runs.FORMAT}
    if tried:  # first, so that no export is ever without it
        runs.save_results(out / "downstream.json", without_paths(tried))
    files.save_tensors(
        out / "checkpoint.pt", without_paths(kept | state.get("as_stored", {}) | small)
    )
    runs.save_results(out / "results.json", without_paths(results))
    print(f"{show.table(results)}\nWrote {out}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Keep only what sampling needs of a run.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run with two stages")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--script", type=Path, help="your own script, if that made the run")
    args = devices.parse_with_machine(parser, argv)
    with files.new_folder([args.out]) as out:
        export(args.run, out, args.script, args.device, args.data_dir)


if __name__ == "__main__":
    metrics.exit_on_error(main)
