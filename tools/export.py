"""A finished run, cut down to what sampling needs, in half precision. assets/pretrained is made so.

python -m tools.export RUN --out assets/pretrained/gan
"""

import argparse
import re
import shlex
from pathlib import Path

import data
import metrics
from support import devices, files, runs, show
from support.errors import InputError, as_typed
from tools import scripts


def without_paths(record: runs.Record) -> runs.Record:
    """An export is for passing on, so it keeps only the last part of a path."""
    s = record["settings"]
    record = record | {
        "settings": s | {k: Path(s[k]).name for k in ("dataset", "labels") if s.get(k)}
    }
    if "command" in record:
        words = shlex.split(record["command"])
        record["command"] = shlex.join(re.sub(r"[^=]*[/\\](?=.)", "", word) for word in words)
    return record


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Keep only what sampling needs of a run.")
    parser.add_argument("run", type=Path, metavar="RUN", help="of ProReGen or ProReGen+")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    args = devices.parse_with_machine(parser, argv)

    results, state = runs.load_results(args.run), runs.load_checkpoint(args.run)
    script = scripts.of_run(state["settings"])
    s = runs.settings_from(script.preset("small", "cmnist"), state["settings"])
    if s.method not in ("proregen", "plus") or s.model == "edit":
        raise InputError(
            f"{args.run} is a {s.method} {s.model} run. Give one of ProReGen or ProReGen+."
        )
    dataset, out = (
        metrics.dataset_of(args.run, results, args.data_dir),
        files.empty_folder(args.out),
    )
    weights = {
        name: w.half() if w.is_floating_point() else w
        for name, w in state["weights"].items()
        # E_res and D_res are small, and tools.explain shows what they make of an image.
        if name.startswith(("res.E.", "res.D.")) or not runs.is_for_training(name, vars(s))
    }
    small = {"weights": weights, "log": [], "only_samples": True}
    model = script.model(dataset.layout, s, state | small, args.device).eval()

    # The scores are those of the rounded weights.
    labels = data.every_pair(
        dataset.layout, -(-s.samples // (dataset.layout.n1 * dataset.layout.n2))
    )
    samples = metrics.generate(model.sample, labels, s.seed, args.device)
    results |= metrics.Judge(dataset, args.data_dir, args.device, s.features, s.preset).score(
        samples
    )
    results["scored"] = metrics.provenance(args.device, as_typed("tools.export", "RUN"))
    kept = {key: state.get(key) for key in ("settings", "code", "layout", "step", "seconds")}
    kept["format"] = runs.FORMAT
    files.save_tensors(
        out / "checkpoint.pt", without_paths(kept | state.get("as_stored", {}) | small)
    )
    runs.save_results(out / "results.json", without_paths(results))
    print(f"{show.table(results)}\nWrote {out}")


if __name__ == "__main__":
    metrics.exit_on_error(main)
