"""Is this machine ready for the grid, and how long will it take? `bash run_all.sh check` runs it.

python -m tools.check --find-jobs       # print how many runs this machine can take at once
python -m tools.check --capture         # succeed if CUDA graphs do what eager mode does

It takes the part of the grid from the variables that run_all.sh does.
"""

import argparse
import contextlib
import io
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import data
import metrics
import vae
from support import capture, devices, drawing, runs
from support.errors import InputError
from support.inception import inception_features, load_inception
from support.settings import Choice
from tools import grid, run_all, scripts
from tools.grid import Job
from tools.rehearsal import Rehearsal, made_up, seconds

import torch
from torch.overrides import TorchFunctionMode

# A card's memory that one run may take, with its CUDA context and its images. These are generous
# guesses, and the check prints the peak that it measures.
GIB_A_RUN = {"demo": 2, "small": 3, "paper": 16}
HOST_GIB_A_RUN = 2
NO_COST = {"corr": 0.99, "seed": 0, "unseen": None}  # settings that change no step's time

# ------------------------------------------------------------------------------------------------
# Does the device compute what it should?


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
    for name in grid.FAMILIES:
        s = replace(scripts.named(name, {}).preset(preset, "cmnist"), batch2=4)
        s = s if name == "edit" else replace(s, batch1=4)
        with DrawnOnTheCpu():
            here, there = (losses_of(s, Rehearsal(where, 1)) for where in (device, "cpu"))
        require_alike(f"the {name} losses on {device} and on the CPU", here, there)


def compare_with_eager(preset: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise InputError("steps are captured on CUDA only.")
    compare_replays(device)
    for name in grid.FAMILIES:
        s = scripts.named(name, {}).preset(preset, "cmnist")
        if s.model in ("gan", "edit"):  # their duel enlarges rounding, unless its steps are short
            s = replace(
                s, **{key: getattr(s, key) / 10 for key in vars(s) if key.startswith("lr_")}
            )
        eager, graph = (losses_of(s, Rehearsal(device, 18, capture=on)) for on in (False, True))
        require_alike(f"captured and eager {s.model} losses", graph, eager)
        if s.model != "edit":
            compare_samples(s, device)


def compare_replays(device: torch.device) -> None:
    """Each replay has to meet its own batch, its own rate and new noise."""

    def step(x: data.Split, lr: float) -> dict[str, torch.Tensor]:
        return {"batch": x.x1 + x.images[:, 0, 0, 0] + lr, "noise": torch.randn(9, device=device)}

    images, graph = made_up("cmnist")[1].to(device), capture.captured(step, device)
    for i in range(capture.WARM_UP + 4):
        found = []
        for how in step, graph:
            devices.seed(i, device)
            found.append(how(images[i : i + 9], float(i)))
        for name, eager in found[0].items():
            if not eager.allclose(found[1][name]):
                raise InputError(f"a captured step does not get the {name} that an eager one does.")


def compare_samples(s: Any, device: torch.device, n: int = 1500) -> None:
    """Pixel by pixel. A graph must be far nearer than other noise or other labels would come."""
    layout, images = made_up("cmnist")
    model = Rehearsal(device, 1).rehearse(layout, images, s).eval()
    for weight in model.parameters():  # or an untrained model would ignore its noise and its labels
        weight.detach().add_(torch.randn_like(weight) * 0.05)
    asked = images.draw(n)  # enough for the last batch to be a replay

    def last(sampler: Any, labels: data.Labels, seed: int) -> torch.Tensor:
        return metrics.generate(sampler, labels, seed, device).images[-250:].float()

    eager, graph = (
        last(model.sample, asked, 0),
        last(drawing.as_one_graph(model.sample, device), asked, 0),
    )
    others = last(model.sample, asked, 1), last(model.sample, images.draw(n), 0)
    gap, *apart = (float((eager - y).abs().mean()) for y in (graph, *others))
    if not gap < min(apart) / 4:
        raise InputError(
            f"captured and eager {s.model} samples differ, by {gap:.1f} of 255 a pixel."
        )
    print(f"ok: captured and eager {s.model} samples agree", flush=True)


def resume_and_score(preset: str, device: torch.device, data_dir: Path, is_captured: bool) -> None:
    """A real run on Colored-MNIST, with enough steps after its resumption for a graph to replay."""
    same = {"preset": preset, "device": device, "data_dir": data_dir, "steps1": 8, "samples": 100}
    same["compile"] = is_captured
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for name, steps in ("whole", 16), ("resumed", 2), ("resumed", 16):
            vae.SCRIPT.execute(same | {"steps2": steps, "out": Path(folder, name)}, [])
        whole, resumed = (runs.load_checkpoint(Path(folder, name)) for name in ("whole", "resumed"))
    print("ok: a run is trained, saved and scored")
    name = "res.G.last.weight"
    gap = float((whole["weights"][name] - resumed["weights"][name]).abs().mean())
    if gap > (whole["settings"]["lr_res"] / 20 if device.type != "cpu" else 0):  # it moves about lr
        raise InputError(f"a resumed run's weights are {gap:.2g} from an unbroken one's.")
    print("ok: a resumed run ends as an unbroken one does", flush=True)


# ------------------------------------------------------------------------------------------------
# How many runs fit at once, and how long will they take?


def container_limit(name: str) -> float:
    """A cgroup's limit: its memory in bytes, or its CPU time as a number of cores."""
    with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
        amount, *period = map(int, Path("/sys/fs/cgroup", name).read_text().split())
        return amount / (period[0] if period else 1)
    return float("inf")


def host_memory() -> float:
    """In bytes, where the system says."""
    with contextlib.suppress(AttributeError, ValueError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float("inf")


def jobs_for(preset: str, device: torch.device) -> int:
    """One run for each core, as far as the host's memory and the card's hold them."""
    memory = min(host_memory(), container_limit("memory.max")) / 2**30
    most = min(torch.get_num_threads(), container_limit("cpu.max"), memory / HOST_GIB_A_RUN)
    if device.type == "cuda":
        most = min(most, torch.cuda.mem_get_info(device)[0] / 2**30 / GIB_A_RUN[preset])
    is_shared = device.type == "cpu" or "Exclusive" not in devices.nvidia_smi("compute_mode")
    return max(1, int(most)) if is_shared and device.type != "mps" else 1


def peak_mib(device: torch.device) -> float | None:
    """The most memory that this process has held there, where the system says."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**20
    per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib


@cache
def rates(s: Any, is_captured: bool, device: torch.device) -> tuple[dict[str, float], float, int]:
    """Seconds for a step of each stage and for drawing one image, and a finished run's bytes."""
    layout, images = made_up(s.dataset, s.size)
    is_gpu, passes = device.type != "cpu", getattr(s, "sample_steps", 1)
    n, warm_up = (8, 16) if is_captured else (4, 2) if is_gpu else (2, 1)
    run = Rehearsal(device, n, warm_up, is_captured)
    model = run.rehearse(layout, images, replace(s, sample_steps=1) if passes > 1 else s).eval()
    if not all(loss.isfinite() for losses in run.losses for loss in losses.values()):
        raise InputError(f"the {s.method} {s.model} has a non-finite loss on {device}.")
    n = 250 if is_gpu else 50
    draw = partial(metrics.generate, model.sample, images[torch.arange(n) % len(images)], 0, device)
    floats = sum(w.numel() for w in model.parameters()) + 2 * list(run.parameters.values())[-1]
    size = 4 * floats + s.samples * images.images[0].numel()  # at most: the samples are packed
    return run.seconds, min(seconds(draw, device) for _ in range(2)) * passes / n, size


def scoring_rates(
    preset: Any, device: torch.device, data_dir: Path, inception: bool
) -> tuple[float, float]:
    """Seconds to score a run on oracle features, and to find one image's Inception features."""
    dataset = data.load(Choice(preset=preset), data_dir)
    with contextlib.redirect_stdout(io.StringIO()):
        judge = metrics.Judge(dataset, data_dir, device, preset=preset)
        per_run, n = (
            seconds(partial(judge.score, dataset.held_out), device),
            8 if device.type == "cpu" else 256,
        )
        if not inception:
            return per_run, 0.0
        net = load_inception(data_dir).to(device)
        embed = partial(inception_features, net, dataset.held_out.images[:n], device)
        return per_run, min(seconds(embed, device) for _ in range(2)) / n


def estimate(every: list[Job], device: torch.device, data_dir: Path, is_captured: bool) -> None:
    jobs = [job for job in every if not job.scores_only and job.name != "continuous"]
    preset, rescored = every[0].preset, sum(job.name == "metrics" for job in every)
    uses_inception = any(job.settings.features == "inception" for job in jobs)
    per_run, per_image = scoring_rates(preset, device, data_dir, uses_inception or rescored > 0)
    training, scoring = 0.0, rescored * (per_run + 2800 * per_image)  # the images it compares
    seeds, disk = len({job.seed for job in every}), 0
    for job in jobs:
        s = job.settings
        kind = replace(s, **NO_COST, steps1=min(s.steps1, 99), steps2=min(s.steps2, 99))
        per_step, per_sample, size = rates(kind, is_captured, device)
        steps = {"I": s.steps1, "II": s.steps2} if "II" in per_step else {"I": s.steps1 + s.steps2}
        steps["I"] *= not job.needs
        training += sum(per_step[stage] * steps[stage] for stage in per_step)
        scoring += per_run + s.samples * (per_sample + per_image * (s.features == "inception"))
        disk += size
    print(f"ok: {rates.cache_info().currsize} kinds of run take their steps and draw")

    hours = (training + scoring) / 3600
    print(
        f"Expected, one run at a time: {hours / seeds:.1f} hours a seed, and {hours:.1f} hours for "
        f"all {seeds}, of which {scoring / 3600:.1f} is drawing and scoring."
    )
    free = shutil.disk_usage(".").free
    print(f"The runs take up to {disk / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB are free.")
    print(
        "That leaves out downloads, decoding, the oracles, the continuous runs and the benchmark."
    )
    peak = peak_mib(device)
    print(
        f"Peak memory on {device}: "
        + (f"{peak:,.0f} MiB a run, besides its images" if peak else "not measured")
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Try this machine on the grid.")
    add = parser.add_argument
    add("--find-jobs", action="store_true", help="only print how many runs fit at once")
    add("--capture", action="store_true", help="only compare captured with eager steps")
    add("--no-compile", action="store_true", help="take eager steps")
    args = devices.parse_with_machine(parser, argv)
    device, preset = args.device, run_all.chosen("PRESET", "small", "|".join(GIB_A_RUN))[0]
    if os.environ.get("PRESET") in (None, "", "paper") and (trouble := devices.trouble_with_card()):
        raise InputError(f"{trouble}\nPRESET=small runs the grid on the CPU instead.")
    if args.find_jobs:
        return print(jobs_for(preset, device))
    if args.capture:
        return compare_with_eager(preset, device)
    is_captured = device.type == "cuda" and not args.no_compile
    print(f"Checking the {preset} preset on {devices.hardware(device)}", flush=True)
    resume_and_score(preset, device, args.data_dir, is_captured)
    if device.type != "cpu":
        compare_with_cpu(preset, device)
    estimate(run_all.chosen_jobs(), device, args.data_dir, is_captured)


if __name__ == "__main__":
    metrics.exit_on_error(main)
