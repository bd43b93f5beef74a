"""Continuous attributes: the set, the regression, the head, and the command."""

import json
from dataclasses import replace
from pathlib import Path

import gan
import metrics
from beyond import continuous, slanted
from support import notebook, runs, sources
from support.errors import InputError
from tools import api, compare, rows

import pytest
import torch
from helpers import InMemory, changed, contents
from PIL import Image

TINY = "--preset demo --images 200 --strays 9 --width 4 --steps1 4 --samples 24 --save-every 2"


def points(n=5000, strays=250):
    return slanted.combinations(n, strays, torch.Generator().manual_seed(0))


def digits_for(x):
    return slanted.painted(sources.bundled_digits()[0], x, torch.Generator().manual_seed(0))


def run(out, *flags):
    continuous.main([*TINY.split(), "--steps2", "4", "--out", out, *flags])
    return runs.load_checkpoint(Path(out))


def test_both_attributes_are_read_back_from_the_pixels():
    real = digits_for(points(500, 500))
    scores = slanted.scores_of(real, real)
    assert scores["correctness"] > 0.99 and max(scores["x1_error"], scores["x2_error"]) < 0.01
    for wrong in replace(real, x1=real.x1 + 0.2), replace(real, x2=real.x2 - 0.15):
        assert slanted.scores_of(wrong, real)["correctness"] < 0.01
    line = torch.eye(28).flip(0)[None]  # it rises to the right, at 45°
    assert slanted.slant_of(line).item() == pytest.approx(1 / slanted.SHEAR)
    assert slanted.colour_of(torch.tensor([-1.0, 0, 1])).argmax(1).tolist() == [0, 1, 2]


def test_coverage_is_of_the_digits_whatever_their_hue_and_slant():
    x = points(300, 300)
    one = slanted.painted(sources.bundled_digits()[0][:1], x, torch.Generator())
    assert slanted.scores_of(one, digits_for(x))["coverage"] < 0.1


def test_strays_cannot_pull_m_and_each_stage_weighs_them_as_it_should():
    x = points()
    x = replace(x, x2=torch.where(torch.arange(len(x)) < 500, 1.0, x.x2))  # all on one side
    m = continuous.fit_m(x, degree=5)
    gamma, is_rare = continuous.residual(m, x), slanted.is_rare(x)
    assert (gamma - (x.x2 - slanted.curve(x.x1))).abs().max() < 0.03
    first, second = continuous.closeness(gamma), continuous.rarity(gamma)
    assert first[is_rare].max() < 0.05 and first[~is_rare].median() > 0.9
    assert second[is_rare].sum() > 0.7 * second.sum()


def test_the_head_is_the_identity_where_gamma_is_0_whatever_its_weights():
    head, y = continuous.Head(slanted.LAYOUT), 2 * torch.rand(5, 3, 28, 28) - 1
    for weight in head.parameters():
        torch.nn.init.normal_(weight)
    old = torch.linspace(-1, 1, 5)
    assert head(y, old, old).equal(y) and not head(y, old, old + 0.1).allclose(y)


def test_a_short_training_draws_rare_hues():
    s = replace(
        continuous.PRESETS["demo"], width=8, steps1=600, batch1=16, steps2=200, batch2=8, lr=6e-3
    )
    model = InMemory().rehearse(slanted.LAYOUT, digits_for(points(3000, 60)), s).eval()
    asked = slanted.to_ask_for(200)["minority"]
    ours, backbone = (
        (slanted.hue_of(metrics.generate(net.sample, asked, 0, "cpu").images) - asked.x2).abs()
        for net in (model, model.mjr)
    )
    assert ours.median() < 0.1 and backbone.median() > 0.6


def test_it_resumes_exactly_and_stage_two_leaves_the_backbone_alone(monkeypatch):
    whole, log, steps = run("whole"), notebook.Notebook.log, iter(range(99))

    def stop_or_log(*args):
        if next(steps) == 7:
            raise KeyboardInterrupt
        log(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(notebook.Notebook, "log", stop_or_log)
        run("broken")
    assert not changed(whole, run("broken"))
    moved = changed(whole, run("other", "--stage1", "whole", "--lr-res", "0.1"))
    assert moved and all(name.startswith("res.") for name in moved)
    before = contents("whole")
    run("whole")
    assert contents("whole") == before and {"set.png", "grid.png"} < before.keys()


@pytest.mark.parametrize("method", ["proregen", "naive", "reweight"])
def test_a_run_is_scored_reported_and_sampled(method):
    assert run("run", "--method", method)["step"] == 8
    (row,) = rows.read(Path("run"))
    assert row["minority"]["real"]["correctness"] == 1 > row["majority"]["coverage"]
    assert rows.experiment_of(row)[1::2][:2] == ("slanted", "continuous")
    compare.main(["run", "run"])
    continuous.main(["--sample", "run", "--x1", "0.4", "--x2", "-0.8", "--samples", "2"])
    last = json.loads(Path("samples/metadata.jsonl").read_text().splitlines()[-1])
    assert last == {"file_name": "000001.png", "slant": 0.4, "hue": -0.8}
    assert Image.open("samples/000001.png").size == (28, 28)


def test_what_it_cannot_do_is_refused():
    run("run")
    for main, flags, cause in [
        (continuous.main, "--sample run --x1 1.2", "outside the training range, -1 to 1"),
        (continuous.main, "--sample run --x2 nan", "outside the training range"),
        (continuous.main, "--sample run --balance", "for discrete pairs"),
        (continuous.main, "--dataset ccifar", "would change nothing"),
        (continuous.main, "--strays 40000", "no more --strays"),
        (gan.SCRIPT.main, "--sample run", "python -m beyond.continuous --sample run"),
        (metrics.main, "run", "for discrete attributes"),
    ]:
        with pytest.raises(InputError, match=cause):
            main(flags.split())
    with pytest.raises(InputError, match="for discrete attributes"):
        api.load("run")
    assert not Path("samples").exists() and not Path("runs").exists()
