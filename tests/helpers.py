"""Tiny runs, as several test files start, stop and compare them."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import baselines
import data
from beyond import plus, published
from support import flags as parsing
from support import runs
from support.notebook import Notebook
from support.settings import READER, Choice
from tools import rows, scripts
from tools.rehearsal import Rehearsal

import numpy as np
import pytest
import torch
from PIL import Image

DEMO = ["--preset", "demo", "--corr", "0.95", "--device", "cpu"]


def load_set(dataset, corr=None, seed=0, data_dir=None, reader=READER, **more):
    (values,) = parsing.checked({"corr": corr, "seed": seed, **more}, Choice)
    return data.load(Choice(dataset=dataset, reader=reader, **values), data_dir)


class InMemory(Rehearsal):
    """Every step of every stage."""

    def __init__(self):
        super().__init__("cpu", 0)

    def steps(self, stage, n, *optimisers):
        return range(n)


def run(family, out, *flags, method="proregen"):
    if method == "proregen":
        family.SCRIPT.main([*DEMO, "--out", out, *flags])
    else:
        model = family.Settings.model
        script = {"published": published, "plus": plus}.get(method, baselines)
        script.main([*DEMO, "--method", method, "--model", model, "--out", out, *flags])
    return torch.load(f"{out}/checkpoint.pt", weights_only=True)


def changed(a, b):
    return {name for name, w in a["weights"].items() if not torch.equal(w, b["weights"][name])}


def contents(folder):
    return {
        path.name: path.read_bytes()
        for path in Path(folder).iterdir()
        if path.is_file() and path.name not in ("lock", ".owner")
    }


def interrupt(family, out, step, *flags, **kwargs):
    """Stop a run after it has taken this many steps, before they can be saved."""
    steps, log = iter(range(100)), Notebook.log

    def stop_or_log(*args):
        if next(steps) == step:
            raise KeyboardInterrupt
        return log(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="resumes"):
        patch.setattr(Notebook, "log", stop_or_log)
        run(family, out, *flags, **kwargs)


N = 40
PAIRS = [("ab"[i % 2], "uv"[(i % 2 + (i % 8 > 5)) % 2]) for i in range(N)]


def picture(i):
    blocks = np.random.default_rng(i).integers(40, 216, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((32, 32), Image.Resampling.BILINEAR)


def write(name="{i}.png", image=picture, folder="set", **options):
    for i, (x1, x2) in enumerate(PAIRS):
        path = Path(folder, name.format(i=i, x1=x1, x2=x2, split="test" if i >= 32 else "train"))
        path.parent.mkdir(parents=True, exist_ok=True)
        image(i).save(path, **options)


def table(
    header="file_name,shape,ground", row="{i}.png,{x1},{x2}", name="set/metadata.csv", rows=range(N)
):
    cells = ({"i": i, "x1": PAIRS[i][0], "x2": PAIRS[i][1], "n": int(i >= 32)} for i in rows)
    lines = [row(**c) if callable(row) else row.format(**c) for c in cells]
    Path(name).write_text("\n".join([header, *lines]), encoding="utf-8")


def load(**flags):
    return load_set("set", attributes=("shape", "ground"), **flags)


def numbers(split):
    """Which picture each image is."""
    every = torch.from_numpy(np.stack([picture(i) for i in range(N)])).permute(0, 3, 1, 2)
    return torch.cdist(split.images.flatten(1).float(), every.flatten(1).float()).argmin(1).tolist()


def assert_read_rightly(dataset, held_out=None):
    everything, layout = dataset.train.join(dataset.held_out), dataset.layout
    assert sorted(numbers(everything)) == list(range(N))
    labels = [
        (layout.x1_names[a], layout.x2_names[b])
        for a, b in zip(everything.x1, everything.x2, strict=True)
    ]
    assert labels == [PAIRS[i] for i in numbers(everything)]
    assert held_out is None or sorted(numbers(dataset.held_out)) == list(held_out)


def row(correctness=0.5, features="oracle", **settings):
    script = scripts.of_settings({"method": settings.get("method", "proregen"), "model": "gan"})
    usual = script.preset("small", settings.get("dataset", "cmnist"))
    result = deepcopy(first_row())
    result["settings"], result["features"] = (
        vars(replace(usual, **settings)),
        features,
    )
    result["format"] = runs.FORMAT
    result["minority"] |= {
        "correctness": correctness,
        "memorisation": 0,
        "coverage": correctness / 2,
    }
    return result


@cache
def first_row():
    return json.loads(rows.ROWS.read_text().partition("\n")[0])
