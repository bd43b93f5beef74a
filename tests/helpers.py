"""Tiny runs, as several test files start, stop and compare them."""

from pathlib import Path

import pytest
import torch

import baselines
import metrics

DEMO = ["--preset", "demo", "--corr", "0.95", "--device", "cpu"]


def run(family, out, *flags, method="proregen"):
    if method == "proregen":
        family.main([*DEMO, "--out", out, *flags])
    else:
        model = family.Settings.model
        baselines.main([*DEMO, "--method", method, "--model", model, "--out", out, *flags])
    return torch.load(f"{out}/checkpoint.pt", weights_only=True)


def changed(a, b):
    return {name for name, w in a["weights"].items() if not torch.equal(w, b["weights"][name])}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != "lock"}


def interrupt(family, out, step, *flags, **kwargs):
    """Stop a run after it has taken this many steps, before they can be saved."""
    steps, log = iter(range(100)), metrics.Notebook.log

    def stop_or_log(*args):
        if next(steps) == step:
            raise KeyboardInterrupt
        return log(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="resumes"):
        patch.setattr(metrics.Notebook, "log", stop_or_log)
        run(family, out, *flags, **kwargs)
