"""A finished run, cut down to what sampling needs, in half precision. assets/pretrained is made so.

python -m tools.export RUN --out assets/pretrained/gan
"""

import argparse
import sys
import tempfile
from pathlib import Path

if not __package__:  # started as a file, so the clone is not on the path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data
import metrics
from data import InputError
from imagesets.files import save_tensors
from records.run import place
from tools import models

ONLY_FOR_TRAINING = {"vae": (".E.",), "gan": (".G.", ".D."), "ddpm": ()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Keep only what sampling needs of a run.")
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run of vae.py, gan.py or ddpm.py")
    add("--out", type=Path, required=True, help="a new folder")
    add("--device", default="auto", type=metrics.parse_device, help="default: a GPU if found")
    data.add_data_dir(parser)
    args = parser.parse_args(argv)

    results, state = metrics.load_results(args.run), metrics.load_checkpoint(args.run)
    s = models.settings_of(state["settings"])
    if s.method != "proregen" or s.model not in ONLY_FOR_TRAINING:
        raise InputError(
            f"{args.run} is a {s.method} {s.model} run. Give one of the three scripts'."
        )
    out, dataset = data.empty_folder(args.out), metrics.dataset_of(args.run, results, args.data_dir)
    weights = {
        name: w.half() if w.is_floating_point() else w
        for name, w in state["weights"].items()
        if not any(part in name for part in ONLY_FOR_TRAINING[s.model])
    }
    model, _ = models.build(dataset.layout, s)
    place(model.eval(), args.device, weights)
    judge = metrics.Judge(dataset, args.data_dir, args.device, s.features, s.preset)
    with tempfile.TemporaryDirectory() as folder:  # the scores are those of the rounded weights
        scores = metrics.evaluate(
            model.sample, judge, Path(folder), state["settings"], state["seconds"]
        )
    kept = {key: state[key] for key in ("format", "settings", "layout", "step", "seconds")}
    save_tensors(
        out / "checkpoint.pt", kept | {"weights": weights, "log": [], "only_samples": True}
    )
    made = {key: results[key] for key in ("command", "versions", "hardware")}
    metrics.save_results(
        out / "results.json", scores | made | {"scored": metrics.provenance(args.device)}
    )
    print(f"{metrics.table(scores)}\nWrote {out}")


if __name__ == "__main__":
    metrics.exit_on_error(main)
