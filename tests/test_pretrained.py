"""The finished runs in assets/pretrained, and the tool that cuts a run down to them."""

from pathlib import Path

import baselines
import data
from support import runs
from support.errors import InputError
from tools import api, export

import pytest
import torch
from helpers import contents, run, table, write

SHIPPED = Path(__file__).parent.parent / "assets/pretrained"


@pytest.mark.parametrize("name", baselines.FAMILIES)
def test_a_shipped_run_draws_rare_pairs_that_another_oracle_names(name, judge):
    baselines.FAMILIES[name].SCRIPT.main(
        ["--sample", f"assets/pretrained/{name}", "--samples", "100"]
    )
    samples = data.load_samples(Path("samples"), judge.layout)
    assert judge.correctness(samples[~judge.layout.is_majority(samples)])["correctness"] > 0.9


def test_they_take_under_6_mb():
    assert sum(path.stat().st_size for path in SHIPPED.glob("*/*")) < 6e6


def test_an_export_draws_what_its_run_does_and_cannot_be_trained(family, quick_runs):
    run(family, "run")
    export.main(["run", "--out", "small"])
    whole, small = (api.load(folder).sample(n=20).int() for folder in ("run", "small"))
    assert (whole - small).abs().max() <= 2
    weights = runs.load_checkpoint(Path("small"))["weights"].values()
    assert torch.float32 not in {w.dtype for w in weights}
    for flag in "--out", "--stage1":
        with pytest.raises(InputError, match="only what sampling needs"):
            family.SCRIPT.main([flag, "small"])


def test_an_export_holds_no_path(tiny_presets, hasty_oracle, tmp_path):
    write(), table()
    flags = ["--attributes", "shape", "ground", f"--labels={tmp_path}/set/metadata.csv"]
    run(
        baselines.gan,
        str(tmp_path / "run"),
        "--dataset",
        str(tmp_path / "set"),
        "--corr",
        "natural",
        *flags,
    )
    export.main([str(tmp_path / "run"), "--out", "small"])
    assert not any(tmp_path.name.encode() in content for content in contents("small").values())
    assert len(api.load("small").sample(n=2)) == 2
