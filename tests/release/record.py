"""Write down what a release offers, for tests/test_release.py to hold every later one to.

    git worktree add ../release 49cd76f
    PYTHONPATH=../release python tests/release/record.py tests/release

It writes names.json, and runs.tar.xz: tiny runs that the release's own code trained and sampled.
"""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import baselines
import data
import ddpm
import gan
import metrics
import vae

SHORT = {"steps1": 4, "steps2": 4, "batch1": 4, "samples": 24, "save_every": 2, "latent": 4}
NARROW = {
    gan: SHORT | {"width_g": 2, "width_d": 2, "head_blocks": 1, "batch2": 32},
    vae: SHORT | {"width": 2, "hidden": 8, "batch2": 4},
    ddpm: SHORT | {"width": 8, "fold": 4, "sample_steps": 2},
}
DIGITS = "--preset demo --dataset mnistcorr --corr 0.95"
FINISHED = [
    (gan, DIGITS),
    (gan, f"{DIGITS} --additive"),
    (gan, f"{DIGITS} --variant plus"),
    (vae, DIGITS),
    (ddpm, DIGITS),
    (ddpm, f"{DIGITS} --variant plus"),
    (baselines, f"{DIGITS} --method naive --model gan"),
    (gan, "--preset demo --dataset photos --attributes kind ground"),
]
STOPPED = [(gan, f"{DIGITS} --seed 1"), (gan, f"{DIGITS} --seed 1 --variant plus")]


def parameters(function):
    """Each parameter's name, and its default as text or None."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, None if p.default is p.empty else repr(p.default)] for p in found]


def describe(thing):
    if inspect.isfunction(thing):
        return {"parameters": [[name, d and d.split(" at 0x")[0]] for name, d in parameters(thing)]}
    if not inspect.isclass(thing) or issubclass(thing, Exception):
        return {}
    own = [c for c in thing.__mro__ if not c.__module__.startswith(("torch", "builtins"))]
    members = sorted({name for c in own for name in vars(c) if not name.startswith("_")})
    if dataclasses.is_dataclass(thing):
        members = [name for name in members if name not in thing.__dataclass_fields__]
    return describe(thing.__init__) | {"members": {m: describe(getattr(thing, m)) for m in members}}


def names(module):
    """What the module defines, and what it imports `as` itself to pass on."""
    found = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.append(node.name)
        elif isinstance(node, ast.Assign):
            found += [n.id for n in ast.walk(node.targets[0]) if isinstance(n, ast.Name)]
        elif isinstance(node, ast.ImportFrom):
            found += [alias.asname for alias in node.names if alias.asname]
    return {name: describe(getattr(module, name)) for name in found}


def flags(module, argv):
    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with contextlib.suppress(SystemExit):
            module.main(argv)
    return sorted(
        flag for action in parse.call_args.args[0]._actions for flag in action.option_strings
    )


def write_photos():
    Path("photos").mkdir()
    rng, rows = np.random.default_rng(0), ["file_name,kind,ground"]
    for pair, n in {"fox,snow": 12, "fox,wood": 5, "owl,snow": 5, "owl,wood": 12}.items():
        for _ in range(n):
            name = f"{len(rows)}.png"
            Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(
                f"photos/{name}"
            )
            rows.append(f"{name},{pair}")
    Path("photos/metadata.csv").write_text("\n".join(rows) + "\n")


def coarse(value):
    """Floats cut to their two leading bits, which an archive packs into a fifth of the room."""
    if isinstance(value, dict):
        return {k: v if k == "step" else coarse(v) for k, v in value.items()}
    if isinstance(value, list):
        return [coarse(v) for v in value]
    if torch.is_tensor(value) and value.dtype == torch.float32:
        return (value.view(torch.int32) & -(2**22)).view(torch.float32)
    return value


def train(script, argv, stop_at=None):
    """Train up to the scoring, or up to a step of stage II, and return the run's folder."""
    before, save = set(Path("runs").glob("*")), gan.save_checkpoint

    def save_and_stop(run, state):
        save(run, state)
        if state["step"] == stop_at:
            raise KeyboardInterrupt

    with (
        patch.object(gan, "save_checkpoint", save_and_stop),
        patch.object(metrics, "evaluate", side_effect=KeyboardInterrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        script.main(argv)
    (run,) = set(Path("runs").glob("*")) - before
    save(run, coarse(gan.load_checkpoint(run)))
    return run


def write_runs():
    write_photos()
    listing = []
    for script, command in FINISHED + STOPPED:
        argv, stopped = [*command.split(), "--device", "cpu"], (script, command) in STOPPED
        sys.argv = [f"{script.__name__}.py", *argv]
        with patch.object(gan, "HEAD_ABLATIONS", ()):  # one block is narrow here, and no ablation
            run = train(script, argv, stop_at=6 if stopped else None)
            if stopped:
                shutil.copytree(run, "kept")
            script.main(argv)
        script.main(["--sample", str(run), "--samples", "4", "--out", f"expected/{run.name}"])
        if stopped:
            shutil.rmtree(run)
            Path("kept").rename(run)
        listing.append({"script": script.__name__, "flags": command, "run": run.as_posix()})
    Path("runs.json").write_text(json.dumps(listing, indent=1))


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def main(out):
    modules = (data, metrics, vae, gan, ddpm, baselines)
    offered = {m.__name__: {"names": names(m), "flags": flags(m, [])} for m in modules}
    offered["baselines"]["flags"] = flags(baselines, ["--model", "ddpm"])
    lines = (f"{json.dumps(name)}: {json.dumps(offer)}" for name, offer in offered.items())
    (out / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    for family, narrow in NARROW.items():
        known = {k: v for k, v in narrow.items() if hasattr(family.Settings, k)}
        s = dataclasses.replace(family.PRESETS["demo"], **known)
        family.preset = lambda name, dataset, s=s: s
    metrics.oracle_steps = lambda dataset: 20
    data.parse_dataset = str  # a relative path, so that the folder's run can be unpacked anywhere
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as cache:
        os.environ["PROREGEN_DATA"] = cache
        os.chdir(work)
        write_runs()
        with tarfile.open(out / "runs.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
