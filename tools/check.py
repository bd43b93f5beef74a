"""Is this machine ready for the grid, and how long will it take? `bash run_all.sh check` runs it.

bash run_all.sh list | python -m tools.check --preset paper
python -m tools.check --find-jobs       # print how many runs this machine can take at once
python -m tools.check --capture         # succeed if CUDA graphs do what eager mode does
"""

import argparse
import contextlib
import io
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import gan
import metrics
from support import devices, runs
from support.errors import InputError
from tools import estimate, scripts
from tools.rehearsal import Rehearsal, made_up

import torch
from torch.overrides import TorchFunctionMode

# A card's memory that one run may take, with its CUDA context and its images. These are generous
# guesses, and the check prints the peak that it measures.
GIB_A_RUN = {"demo": 2, "small": 3, "paper": 16}


class DrawnOnTheCpu(TorchFunctionMode):
    """Each device has its own generator. Under this, they all get the CPU's numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn_like:
            return torch.randn(args[0].shape).to(args[0])
        if func is torch.randint_like:
            return func(torch.empty(args[0].shape), *args[1:]).to(args[0])
        if func in (torch.rand, torch.randn, torch.randint) and "device" in kwargs:
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return func(*args, **kwargs)


def losses_of(s: Any, run: Rehearsal) -> torch.Tensor:
    layout, images = made_up("cmnist")
    run.rehearse(layout, images, s)
    return torch.tensor([float(loss) for losses in run.losses for loss in losses.values()])


def require_alike(what: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """TF32 and bf16 round to two or three digits, and a GAN's steps enlarge that."""
    if not torch.allclose(ours, theirs, rtol=0.05, atol=0.02):
        raise InputError(f"{what} differ: {ours.tolist()} and {theirs.tolist()}.")
    print(f"ok: {what} agree", flush=True)


def compare_with_cpu(preset: str, device: torch.device) -> None:
    for name, script in scripts.OURS.items():
        s = replace(script.preset(preset, "cmnist"), batch2=4)
        s = s if name == "edit" else replace(s, batch1=4)
        with DrawnOnTheCpu():
            here, there = (losses_of(s, Rehearsal(where, 1)) for where in (device, "cpu"))
        require_alike(f"the {name} losses on {device} and on the CPU", here, there)


def compare_with_eager(preset: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise InputError("steps are captured on CUDA only.")
    for script in scripts.OURS.values():
        s = script.preset(preset, "cmnist")
        if s.model in ("gan", "edit"):  # their duel enlarges rounding, unless its steps are short
            s = replace(
                s, **{key: getattr(s, key) / 10 for key in vars(s) if key.startswith("lr_")}
            )
        eager, graph = (losses_of(s, Rehearsal(device, 18, capture=on)) for on in (False, True))
        require_alike(f"captured and eager {s.model} losses", graph, eager)
        if s.model != "edit":
            compare_samples(s, device)


def compare_samples(s: Any, device: torch.device, n: int = 1500) -> None:
    layout, images = made_up("cmnist")
    model = Rehearsal(device, 1).rehearse(layout, images, s).eval()
    asked = images[torch.arange(n) % len(images)]  # enough for the last batches to be replays
    eager, graph = (
        metrics.generate(sampler, asked, 0, device).images.float().mean((1, 2, 3))[-10:]
        for sampler in (model.sample, metrics.as_one_graph(model.sample, device))
    )
    require_alike(f"captured and eager {s.model} samples", graph, eager)


def resume_and_score(preset: str, device: torch.device, data_dir: Path) -> None:
    """A real run on Colored-MNIST, which also fetches what the grid's first run would."""
    same = {"preset": preset, "device": device, "data_dir": data_dir, "steps1": 4, "samples": 100}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for name, steps in ("whole", 4), ("resumed", 2), ("resumed", 4):
            gan.SCRIPT.execute(
                same | {"steps2": steps, "out": Path(folder, name), "compile": False}, []
            )
        whole, resumed = (runs.load_checkpoint(Path(folder, name)) for name in ("whole", "resumed"))
    print("ok: a run is trained, saved and scored")
    heads = (
        torch.cat(
            [w.flatten() for name, w in state["weights"].items() if name.startswith("res.G.")]
        )
        for state in (whole, resumed)
    )
    gap = float(torch.sub(*heads).abs().mean())
    if gap > (whole["settings"]["lr_res"] / 4 if device.type != "cpu" else 0):  # a step is about lr
        raise InputError(f"a resumed run's weights are {gap:.2g} from an unbroken one's.")
    print("ok: a resumed run ends as an unbroken one does", flush=True)


def jobs_for(preset: str, device: torch.device) -> int:
    """One run for each core, as far as the card's free memory holds them."""
    cores = torch.get_num_threads()
    if device.type != "cuda":
        return cores if device.type == "cpu" else 1
    free, _ = torch.cuda.mem_get_info(device)
    return max(1, min(cores, int(free / 2**30 / GIB_A_RUN[preset])))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Try this machine on the grid from standard input."
    )
    add = parser.add_argument
    add("--preset", choices=GIB_A_RUN, help="default: small")
    add("--find-jobs", action="store_true", help="only print how many runs fit at once")
    add("--capture", action="store_true", help="only compare captured with eager steps")
    args = devices.parse_with_machine(parser, argv)
    device, preset = args.device, args.preset or "small"
    if args.preset in (None, "paper") and (trouble := devices.trouble_with_card()):
        raise InputError(f"{trouble}\nPRESET=small runs the grid on the CPU instead.")
    if args.find_jobs:
        return print(jobs_for(preset, device))
    if args.capture:
        return compare_with_eager(preset, device)

    lines = [] if sys.stdin.isatty() else sys.stdin.read().splitlines()
    if not lines:
        raise InputError(
            "give the grid's commands on standard input, or run: bash run_all.sh check"
        )
    print(f"Checking the {preset} preset on {devices.hardware(device)}", flush=True)
    resume_and_score(preset, device, args.data_dir)
    if device.type != "cpu":
        compare_with_cpu(preset, device)
    estimate.report(lines, preset, device, args.data_dir)


if __name__ == "__main__":
    metrics.exit_on_error(main)
