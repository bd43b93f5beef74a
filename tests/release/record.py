"""Tiny runs that a release's own code trained and sampled, for tests/test_old_runs.py.

    git worktree add ../release d6f05d5
    PYTHONPATH=../release python tests/release/record.py tests/release/format5.tar.xz

Each earlier archive came from this file as it stands in the commit that added the archive.
"""

import contextlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import baselines
import ddpm
import gan
import metrics
import vae
from beyond import continuous, edit, latent, plus, published
from support import files, notebook, runs, settings
from tools import export

import numpy as np
import torch
from PIL import Image

SHORT = "--preset demo --steps2 4 --samples 24 --device cpu --set save_every=2"
GAN = f"{SHORT} steps1=4 batch1=4 latent=4 width_g=2 width_d=2"
VAE = f"{SHORT} steps1=4 latent=4 width=2"
DDPM = f"{SHORT} steps1=4 batch1=4 width=8 fold=4 sample_steps=3"
EDIT = f"{SHORT} width=2 width_d=2"
PHOTOS = "--dataset photos --attributes kind ground"
THEIRS = "--head-blocks 1 --model gan"
RUNS = {  # the script, its flags, and the step at which it is stopped
    "gan": (gan, GAN, None),
    "gan-zigzags": (gan, f"{GAN} --dataset mnistcorr --lr-res 0.1", None),
    "gan-photos": (gan, f"{GAN} {PHOTOS} --lr-res 0.1", None),
    "vae": (vae, f"{VAE} hidden=8 --lr-res 1", None),
    "ddpm": (ddpm, f"{DDPM} --lr-res 0.1", None),
    "latent": (latent, f"{VAE} hidden=8 --lr-res 1", None),
    "plus-gan": (plus, f"{GAN} --model gan --r1 0 --lr-res 0.1", None),
    "plus-vae": (plus, f"{VAE} hidden=8 --model vae --lr-res 1", None),
    "plus-ddpm": (plus, f"{DDPM} --model ddpm --lr-res 1", None),
    "published-gan": (published, f"{GAN} {THEIRS} --lr-res 0.05", None),
    "naive-ddpm": (baselines, f"{DDPM} --method naive --model ddpm", None),
    "edit": (edit, EDIT, None),
    "continuous": (continuous, f"{VAE} hidden=8 images=200 strays=20 --lr-res 1", None),
    "gan-in-stage-2": (gan, GAN, 6),
    "ddpm-in-stage-1": (ddpm, DDPM, 2),
    "ddpm-in-stage-2": (ddpm, DDPM, 6),
    "plus-ddpm-in-stage-2": (plus, f"{DDPM} --model ddpm", 6),
}


def main_of(script):
    return getattr(script, "SCRIPT", script).main


def write_photos():
    Path("photos").mkdir()
    rng, rows = np.random.default_rng(0), ["file_name,kind,ground"]
    for pair, n in {"fox,10": 12, "fox,9": 5, "owl,10": 5, "owl,9": 12}.items():
        for _ in range(n):
            name = f"{len(rows)}.png"
            pixels = rng.integers(256, size=(4, 6, 3), dtype=np.uint8)  # wide, so it is cropped
            Image.fromarray(pixels).save(f"photos/{name}")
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


def train(script, argv, stop_at):
    """Up to a step, or else up to the scoring, which then meets the coarse weights."""
    save = notebook.save_checkpoint

    def save_and_stop(run, state):
        is_last = state["step"] == state["settings"]["steps1"] + state["settings"]["steps2"]
        if is_last:  # a finished run never reads Adam's moments
            state = state | {"optimisers": []}
        save(run, coarse(state))
        if is_last or state["step"] == stop_at:
            raise KeyboardInterrupt

    with (
        patch.object(notebook, "save_checkpoint", save_and_stop),
        contextlib.suppress(KeyboardInterrupt),
    ):
        main_of(script)(argv)
    if not stop_at:
        main_of(script)(argv)


def write_runs():
    write_photos()
    listing = []
    for name, (script, flags, stop_at) in RUNS.items():
        run = f"runs/{name}"
        sys.argv = [f"{script.__name__}.py", *flags.split(), "--out", run]
        train(script, sys.argv[1:], stop_at)
        Path(run, "grid.png").unlink(missing_ok=True)  # to save room
        if not stop_at:
            flags_of_edits = ["--anyway"] * (script is edit)
            asked = ["--samples", "4", "--out", f"expected/{name}", *flags_of_edits]
            main_of(script)(["--sample", run, *asked])
            samples = np.load(f"{run}/samples.npz")
            np.savez_compressed(f"{run}/samples.npz", **{k: v[:24] for k, v in samples.items()})
            Path(run, "training-edits.npz").unlink(missing_ok=True)
        listing.append({"script": script.__name__, "flags": flags, "run": run})
    export.main(["runs/gan", "--out", "runs/exported"])
    gan.SCRIPT.main(["--sample", "runs/exported", "--samples", "4", "--out", "expected/exported"])
    Path("runs.json").write_text(json.dumps(listing, indent=1))
    run = Path("runs/gan-photos")
    dataset = metrics.TASK.dataset_of(run, runs.load_results(run), settings.default_data_dir())
    files.save_samples(Path("expected/photos-train.npz"), dataset.train)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


class Unresolved(type(Path())):
    """A path that stays relative, so that a folder's run can be unpacked anywhere."""

    def resolve(self):
        return self


def main(out):
    metrics.oracle_steps = lambda dataset: 20
    settings.Path = Unresolved
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as cache:
        os.environ["PROREGEN_DATA"] = cache
        os.chdir(work)
        write_runs()
        with tarfile.open(out, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
