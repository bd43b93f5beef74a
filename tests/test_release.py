"""The two promises: what was written against a release, or stored by one, keeps working.

tests/release/record.py wrote both files that are read here, with the code of commit 49cd76f.
"""

import argparse
import importlib
import inspect
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DEMO, changed, contents, run
from PIL import Image
from release.record import flags, parameters

import baselines
import data
import gan
import metrics
from tools import rows

RELEASE = Path(__file__).parent / "release"
OFFERED = json.loads((RELEASE / "names.json").read_text())
with tarfile.open(RELEASE / "format1.tar.xz") as archive:
    RUNS = json.load(archive.extractfile("runs.json"))
each_run = pytest.mark.parametrize("stored", RUNS, ids=[Path(r["run"]).name for r in RUNS])


def assert_offers(thing, released, where):
    if "parameters" in released:
        now = parameters(thing.__init__ if inspect.isclass(thing) else thing)
        then, kinds = released["parameters"], inspect.signature(thing).parameters
        if where == "data.load":  # corr is still 0.99 by default, but no longer thins a folder
            now[1][1] = "0.99"
        now = [
            p for p in now if p[0] not in kinds or kinds[p[0]].kind < inspect.Parameter.KEYWORD_ONLY
        ]
        for (name, default), (name_now, default_now) in zip(then, now[: len(then)], strict=True):
            assert name == name_now and (default_now or "").startswith(default or ""), (where, name)
        assert all(default is not None for _, default in now[len(then) :]), where
    for name, member in released.get("members", {}).items():
        assert_offers(getattr(thing, name), member, f"{where}.{name}")


@pytest.mark.parametrize("name", OFFERED)
def test_every_name_parameter_default_and_flag_is_still_there(name):
    module = importlib.import_module(name)
    for member, released in OFFERED[name]["names"].items():
        assert_offers(getattr(module, member), released, f"{name}.{member}")
    argv = ["--model", "ddpm"] if name == "baselines" else []
    assert set(OFFERED[name]["flags"]) <= set(flags(module, argv))


@pytest.fixture
def unpacked(hasty_oracle, quick_runs):
    with tarfile.open(RELEASE / "format1.tar.xz") as archive:
        archive.extractall(filter="data")


def pixels(folder):
    return np.stack([Image.open(path) for path in sorted(Path(folder).glob("*.png"))]).astype(int)


@each_run
def test_a_stored_run_is_found_by_its_command_and_draws_the_same_pixels(unpacked, stored):
    """Two of them were stopped half way through stage II, and have to resume first."""
    script, folder = importlib.import_module(stored["script"]), Path(stored["run"])
    was_finished, before = (folder / "results.json").exists(), contents(folder)
    own = ["--out", str(folder)] if "photos" in folder.name else stored["flags"].split()
    script.main([*own, "--device", "cpu"])
    assert len(list(Path("runs").iterdir())) == len(RUNS)
    assert (contents(folder) == before) == was_finished
    script.main(["--sample", str(folder), "--samples", "4", "--device", "cpu"])
    difference = abs(pixels("samples") - pixels(Path("expected", folder.name)))
    assert difference.max() <= 1 and difference.mean() < 0.02  # another CPU may round otherwise


@each_run
def test_a_stored_run_serves_as_stage_one_and_is_scored_again(unpacked, stored):
    script, folder = importlib.import_module(stored["script"]), Path(stored["run"])
    more = [] if script is baselines else ["--steps2", "1", "--set", "batch2=2"]
    script.main(
        ["--stage1", str(folder), "--samples", "4", "--out", "new", "--device", "cpu", *more]
    )
    old, new = (metrics.load_checkpoint(run)["weights"] for run in (folder, Path("new")))
    assert all(torch.equal(w, new[name]) for name, w in old.items() if name.startswith("mjr."))
    if (folder / "results.json").exists():
        metrics.main([str(folder), "--device", "cpu"])
        again, first = rows.read(folder)
        assert again["minority"]["n_judged"] == first["minority"]["n_judged"] > 0


def test_a_plus_run_is_migrated_to_the_rate_and_batch_that_it_used(unpacked):
    for model, lr in ("gan", 5e-3), ("ddpm", 1e-2):
        folder = Path(f"runs/proregen-{model}-mnistcorr-0.95-demo-seed0-variant=plus")
        assert json.loads((folder / "results.json").read_text())["settings"]["batch2"] == 32
        for record in (
            metrics.load_checkpoint(folder),
            metrics.load_results(folder),
            *rows.read(folder),
        ):
            assert (record["settings"]["lr_res"], record["settings"]["batch2"]) == (lr, 16)


def test_a_baselines_summed_steps_agree_with_the_flags_that_made_them(unpacked):
    argv = ["--out", "runs/naive-gan-mnistcorr-0.95-demo-seed0", "--steps1", "4", "--steps2"]
    baselines.main([*argv, "4"])
    with pytest.raises(data.InputError, match="steps2 is 8 there and 9 here"):
        baselines.main([*argv, "5"])


def test_a_program_of_the_first_release_trains_what_the_script_does(family, quick_runs):
    parser = argparse.ArgumentParser()
    family.add_arguments(parser)
    args = parser.parse_args(DEMO)
    s, whole = family.settings_from(args), run(family, "script")
    family.experiment(family.ProReGen, s, args)
    folder = family.default_folder(s)
    assert not changed(whole, family.load_checkpoint(folder))

    dataset = data.from_arguments(args)
    state = family.load_stage1(folder, s, dataset.layout)
    torch.manual_seed(s.seed)
    model = family.ProReGen(dataset.layout, s).to(memory_format=torch.channels_last)
    model.load_state_dict(model.state_dict() | state["weights"])
    family.train(model, model.stages(dataset.train), s, state, Path())
    assert not changed(whole, {"weights": model.state_dict()})

    family.sample({"proregen": family.ProReGen}, parser.parse_args(["--sample", str(folder)]))
    assert len(pixels("samples")) == 100


def test_build_still_gives_plus_its_own_rates_and_m_its_errors(digits):
    assert gan.build(digits.layout, gan.Settings(variant="plus")).res.lr_g == 5e-3
    model = gan.ProReGen(digits.layout, replace(gan.Settings(), m_error=0.5))
    batch = model.stages(digits.train)[1].draw()
    assert (model.gamma(batch) != gan.residual(model.m, batch)).any(1).sum() == 16
