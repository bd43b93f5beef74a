"""The picture of the method shows what the model does."""

import data
import gan
import metrics
from support.errors import InputError
from tools import api, explain

import pytest
import torch
from helpers import run
from PIL import Image


@pytest.fixture
def panels(monkeypatch):
    """The columns of each panel that is drawn."""
    drawn, panel = [], explain.panel
    monkeypatch.setattr(explain, "panel", lambda *a: drawn.append(a[1]) or panel(*a))
    return drawn


@pytest.mark.parametrize("name, count", [("vae", 3), ("gan", 3), ("ddpm", 1)])
def test_the_result_is_the_runs_sample_and_the_sum_of_its_parts(name, count, panels):
    explain.main([f"assets/pretrained/{name}"])
    shipped = api.load(f"assets/pretrained/{name}")
    x = explain.rare_pairs(shipped.layout)
    backbone, residual, result = panels[0].values()
    sampled = metrics.generate(shipped.model.sample, x, 0, "cpu").images
    assert (result - data.to_float(sampled)).abs().max() < 0.01  # samples are rounded to 8 bits
    torch.testing.assert_close(backbone + 2 * residual, result)
    assert len(panels) == count and Image.open("method.png").height > 400


def test_the_shipped_e_res_takes_a_real_images_rare_colour_away(panels, judge):
    explain.main(["assets/pretrained/vae"])
    x, (real, handed) = explain.rare_pairs(judge.layout), panels[2].values()
    named = [judge.oracle(y)[1].argmax(1) for y in (real, handed)]
    assert named[0].equal(x.x2) and (named[1] != x.x2).sum() >= 4


@pytest.mark.parametrize("method", ["proregen", "plus", "published"])
def test_it_draws_what_d_res_makes_of_a_real_image(method, tiny_presets, quick_runs, panels):
    run(gan, "a", method=method)
    explain.main(["a"])
    assert list(panels[2]) == ["real", "after D_res"]


def test_it_refuses_a_baseline(tiny_presets, quick_runs):
    run(gan, "naive", method="naive")
    with pytest.raises(InputError, match="naive gan run, which has no two stages"):
        explain.main(["naive"])
