"""Every method from end to end: what its stages move, that it resumes, and that it learns."""

from dataclasses import replace
from pathlib import Path

import ddpm
import gan
import metrics
import vae
from support import runs
from tools import scripts
from tools.rehearsal import Rehearsal

import numpy as np
import pytest
import torch
from helpers import InMemory, changed, interrupt, run

pytestmark = pytest.mark.usefixtures("quick_runs")
READ_THE_LABELS = {
    "vae": {"mjr.G.layers.0.weight", "mjr.G.colours.weight", "mjr.E.from_c.weight"},
    "gan": {
        "mjr.G.layers.0.weight",
        "mjr.G_ema.layers.0.weight",
        "mjr.G.colours.weight",
        "mjr.G_ema.colours.weight",
        "mjr.D.score.weight",
        "mjr.D.score.bias",
    },
    "ddpm": {"mjr.net.from_c.weight"},
}


def test_stage_two_moves_every_residual_weight_and_nothing_of_stage_one(family):
    before, after = run(family, "a", "--steps2", "0"), run(family, "b", "--lr-res", "0.03")
    heads = {name for name, w in after["weights"].items() if name.startswith("res.") and w.numel()}
    assert changed(before, after) == heads
    with np.load("a/samples.npz") as a, np.load("b/samples.npz") as b:
        same = (a["images"] == b["images"]).all((1, 2, 3))
        assert np.array_equal(same, a["x1"] == a["x2"])  # where γ = 0, stage I stands alone


@pytest.mark.parametrize("method", ["proregen", "published", "plus"])
def test_the_backbone_is_frozen_in_stage_two(family, digits, method):
    s = scripts.of_settings({"method": method, "model": family.Settings.model}).preset(
        "demo", "cmnist"
    )
    mjr = Rehearsal("cpu", 1).rehearse(digits.layout, digits.train, s).mjr
    assert not mjr.training and not any(w.requires_grad for w in mjr.parameters())


def test_a_baseline_has_proregens_backbone_and_the_steps_of_both_stages(family):
    ours, theirs = run(family, "a"), run(family, "b", method="naive")
    assert theirs["step"] == ours["step"] == 8
    assert set(theirs["weights"]) == {name for name in ours["weights"] if name.startswith("mjr.")}
    grown = {}
    for name, w in theirs["weights"].items():  # a layer that reads the labels has x2's ten as well
        grown[name] = (torch.tensor(w.shape) - torch.tensor(ours["weights"][name].shape)).tolist()
    grown = {name: by for name, by in grown.items() if any(by)}
    assert grown and all(sorted(by)[-1] == sum(by) == 10 for by in grown.values())
    assert set(grown) == READ_THE_LABELS[family.Settings.model]


@pytest.mark.parametrize(
    "script, method, flags",
    [
        (vae, "proregen", ""),
        (gan, "proregen", ""),
        (ddpm, "proregen", ""),
        (ddpm, "plus", ""),
        (gan, "published", "--single-stage --batch1 16 --steps2 4"),
        (gan, "reweight", ""),
        (vae, "chvae", "--steps2 4 --batch1 4 --batch2 4 --save-every 2"),
        (gan, "causalgan", "--dataset mnistcorr --steps2 4"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tiny_presets, hasty_oracle, script, method, flags):
    """It is stopped before any step, within stage I, on the boundary and within stage II."""
    unbroken = run(script, "a", *flags.split(), method=method)
    for steps, saved in (0, 0), (3, 2), (2, 4), (3, 6):
        interrupt(script, "b", steps, *flags.split(), method=method)
        assert runs.load_checkpoint(Path("b"))["step"] == saved
    assert not changed(unbroken, run(script, "b", *flags.split(), method=method))
    assert np.array_equal(np.load("a/samples.npz")["images"], np.load("b/samples.npz")["images"])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # raised inside torch.compile
def test_compile_changes_no_weight_and_no_name(tiny_presets, monkeypatch):
    graphs, compile = [], torch.compile

    def note(graph, inputs):  # in place of the real compiler, which takes minutes
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda net, mode: compile(net, backend=note))
    torch.compiler.reset()
    eager, compiled = run(gan, "a"), run(gan, "b", "--compile")
    assert graphs and not changed(eager, compiled)


def scores(s, digits, judge):
    """Majority correctness, and the share of the minority that has the colour asked for."""
    model = InMemory().rehearse(digits.layout, digits.train, s)
    samples = metrics.generate(model.eval().sample, digits.layout.every_pair(3), 0, "cpu")
    is_majority = digits.layout.is_majority(samples)
    majority, minority = (judge.correctness(samples[rows]) for rows in (is_majority, ~is_majority))
    return majority["correctness"], minority["x2_correctness"]


SHORT = {
    "vae": {"steps1": 1000, "steps2": 250, "batch2": 4, "lr_res": 6e-3},
    "gan": {"steps1": 700, "steps2": 500, "batch2": 8},
    "ddpm": {"steps1": 600, "batch1": 16, "lr": 4e-3, "steps2": 400, "sample_steps": 4},
}
SHORT["ddpm"] |= {"lr_res": 2e-3, "few_images": 0}


@pytest.mark.parametrize("name, least", [("vae", 0.8), ("gan", 0.6), ("ddpm", 0.5)])
def test_a_short_training_learns_the_majority_and_the_rare_colours(digits, judge, name, least):
    s = replace(scripts.named(name, {}).preset("demo", "cmnist"), **SHORT[name])
    majority, rare_colours = scores(s, digits, judge)
    assert majority > least and rare_colours > 0.7  # chance is 0.01, and the backbone alone has 0
