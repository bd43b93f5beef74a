"""Tiny runs, as several test files start, stop and compare them."""

from pathlib import Path

import baselines
import data
from beyond import plus, published
from support import flags as parsing
from support.notebook import Notebook
from support.settings import READER, Choice
from tools.rehearsal import Rehearsal

import pytest
import torch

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
        if path.name not in ("lock", ".owner")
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
