"""The networks as the paper has them, and the ablation that only they have."""

from dataclasses import replace

import pytest
import torch
from helpers import changed, run

import data
import ddpm
import gan
from beyond import published
from support import runs
from support.errors import InputError
from tools.rehearsal import Rehearsal, made_up


@pytest.mark.parametrize(
    "model, dataset, part, expected, rel",
    [
        ("gan", "cmnist", "res", 51_270, 0),
        ("gan", "cmnist", "mjr", 3.2e6, 0.1),
        ("gan", "mnistcorr", "res", 133_600, 1e-3),
        ("gan", "ccifar", "res", 157_200, 1e-3),
        ("vae", "cmnist", "mjr", 10.2e6, 0.1),
        ("vae", "mnistcorr", "res", 300_200, 1e-3),
        ("ddpm", "cmnist", "res", 5.1e6, 0.1),
        ("ddpm", "ccifar", "mjr", 9.9e6, 0.1),
        ("ddpm", "celeba", "mjr", 23e6, 0.1),
    ],
)
def test_the_paper_preset_has_table_11s_sizes(model, dataset, part, expected, rel):
    script, (layout, _) = published.script("published", model), made_up(dataset)
    with torch.device("meta"):
        net = getattr(script.make(layout, script.preset("paper", dataset)), part)
    size = sum(w.numel() for name, w in net.named_parameters() if "G_ema" not in name)
    assert size == pytest.approx(expected, rel=rel)


def test_the_frozen_discriminator_has_the_only_verdict(digits):
    model = published.Gan(digits.layout, published.preset("gan", "demo", "cmnist"))
    x, verdict = digits.train[:2], torch.tensor([3.0, -1.0])
    assert model.res.D(data.to_float(x.images), torch.ones(2, 10), x, lambda y: verdict) is verdict


@pytest.mark.parametrize("inject", [True, False])
def test_the_second_u_net_reads_the_first_ones_features(digits, inject):
    s = replace(published.preset("ddpm", "demo", "cmnist"), inject=inject)
    model, x = published.Diffusion(digits.layout, s), data.request(digits.layout, 7, 3, 2)
    for weight in model.res.injections.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    ddpm.denoising_loss(
        model.predict, data.Split(**vars(x), images=digits.train.images[:2]), s
    ).backward()
    down, up = (net[0].conv1.weight.grad.any() for net in (model.mjr.net.down, model.mjr.net.up))
    assert down == inject and not up


def test_it_borrows_the_scripts_stage_one(tiny_presets, quick_runs):
    ours, theirs = run(gan, "ours"), run(gan, "b", "--stage1", "ours", method="published")
    assert not changed({"weights": runs.stage_one(ours)}, theirs)
    assert theirs["settings"]["method"] == "published" and theirs["log"][-1]["stage"] == "II"
    with pytest.raises(InputError, match="no stage I"):
        run(gan, "c", "--stage1", "ours", "--single-stage", method="published")


def test_in_one_stage_everything_moves_and_only_the_minority_meets_the_heads(digits):
    s, rows = replace(published.preset("gan", "demo", "cmnist"), single_stage=True, batch1=64), []
    model = published.Gan(digits.layout, s)
    model.res.G.register_forward_pre_hook(lambda net, inputs: rows.append(inputs[2]))
    before = {name: w.clone() for name, w in model.state_dict().items()}
    published.train(model, digits.train, s, Rehearsal("cpu", 3))
    assert 0 < sum(map(len, rows)) < 30 and not any(
        digits.layout.is_majority(x).any() for x in rows
    )
    assert changed({"weights": before}, {"weights": model.state_dict()}) >= {
        "mjr.D.score.weight",
        "res.G.last.weight",
        "res.D.last.weight",
    }
