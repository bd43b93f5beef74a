"""How fast it is, as ratios that are measured side by side. Run it on an idle machine.

python -m tools.bench                           # every part
python -m tools.bench --preset paper --only stages operations
"""

import argparse
import sys
from pathlib import Path

import torch

if not __package__:  # started as a file, so the clone is not on the path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data
import metrics
from tools.benchmarks import quality, scoring, training

PARTS = {
    "stages": training.stages,
    "operations": training.operations,
    "steps": training.steps,
    "plus": quality.plus,
    "ddim": quality.ddim,
    "statistics": scoring.statistics,
    "inception": scoring.inception,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure costs, and speed beside the usual way.")
    add, count = parser.add_argument, data.whole_number
    add("--only", nargs="+", default=list(PARTS), choices=PARTS, help="default: every part")
    add("--preset", default="small", choices=("demo", "small", "paper"), help="default: small")
    add("--steps", default=10, type=count(1), help="timed in each round (default: 10)")
    add("--per-pair", default=10, type=count(1, 1000), help="samples in ddim (default: 10)")
    add("--device", default="auto", type=metrics.parse_device, help="default: a GPU if found")
    data.add_data_dir(parser)
    args = parser.parse_args(argv)

    print(f"The {args.preset} preset on {metrics.provenance(args.device)['hardware']}")
    print("A comparison reads: our work, the other way, its cost, our cost, and their ratio.")
    for name in args.only:
        print(f"\n[{name}]", flush=True)
        torch.manual_seed(0)
        PARTS[name](args)


if __name__ == "__main__":
    metrics.exit_on_error(main)
