"""The networks as the paper has them, and the ablation that only they have."""

from collections import Counter
from dataclasses import replace

import data
import ddpm
import gan
from beyond import published
from support import asking
from support.errors import InputError
from support.settings import marked
from tools.rehearsal import Rehearsal, made_up

import pytest
import torch
from helpers import InMemory, run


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


@pytest.mark.parametrize("inject", [True, False])
def test_the_second_u_net_reads_the_first_ones_features(digits, inject):
    s = replace(published.preset("ddpm", "demo", "cmnist"), inject=inject)
    model, x = published.Diffusion(digits.layout, s), asking.request(digits.layout, 7, 3, 2)
    for weight in model.res.injections.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    ddpm.denoising_loss(
        model.predict, data.Split(**vars(x), images=digits.train.images[:2]), s
    ).backward()
    down, up = (net[0].conv1.weight.grad.any() for net in (model.mjr.net.down, model.mjr.net.up))
    assert down == inject and not up


def test_one_stage_has_the_batches_and_the_rates_of_two_but_freezes_nothing(digits, monkeypatch):
    s = replace(published.preset("gan", "demo", "cmnist"), steps1=12, steps2=4, batch1=6, batch2=3)
    found, descend = {}, gan.descend
    for single in False, True:
        model, batches, rates = published.Gan(digits.layout, s), [], []

        def noting(optimiser, loss, lr, model=model, rates=rates):
            before = model.mjr.G.colours.weight.clone()
            descend(optimiser, loss, lr)
            if optimiser.param_groups[0]["betas"][0]:  # a head's has momentum
                rates.append((lr, not before.equal(model.mjr.G.colours.weight)))

        monkeypatch.setattr(gan, "descend", noting)
        model.mjr.c = lambda x, c=model.mjr.c, batches=batches: batches.append(x) or c(x)
        published.train(model, digits.train, replace(s, single_stage=single), InMemory())
        kinds = {id(x): tuple(digits.layout.is_majority(x).tolist()) for x in batches}
        assert Counter(kinds.values()) == {(True,) * 6: 12, (False,) * 3: 4}
        assert rates[0][0] == s.lr_d_res and rates[-1][0] <= s.lr_res / 2
        found[single] = any(moved for _, moved in rates)
    assert found == {False: False, True: True}


def test_its_diffusion_has_the_stage_one_and_the_sampler_of_its_rivals():
    for dataset in data.BUILDERS:
        ours, theirs = ddpm.preset("small", dataset), published.preset("ddpm", "small", dataset)
        differ = {key for key, value in vars(ours).items() if vars(theirs)[key] != value}
        assert differ - {"method"} <= marked(ours, "stage II")


def test_stage_two_draws_z_from_the_whole_prior_and_never_hides_gamma(digits):
    s, drawn = replace(published.preset("gan", "demo", "cmnist"), steps1=0, batch2=64), []
    model = published.Gan(digits.layout, s)
    model.mjr.G_ema.register_forward_pre_hook(lambda net, inputs: drawn.append(inputs[0].std()))
    published.train(model, digits.train, s, Rehearsal("cpu", 1))
    assert drawn == [pytest.approx(1, abs=0.05)] and s.spread < 0.9

    model = published.Diffusion(digits.layout, published.preset("ddpm", "demo", "cmnist"))
    model.res.register_forward_pre_hook(lambda net, inputs: drawn.append(inputs[2]))
    model.predict(torch.randn(4, 3, 28, 28), torch.tensor([9]), digits.train[:4], label_mask=0)
    assert drawn[-1].any(1).all()


def test_a_setting_of_our_stage_two_alone_is_refused():
    with pytest.raises(InputError, match="few_images would change nothing in published"):
        published.main(["--model", "gan", "--few-images", "1"])


def test_a_single_stage_is_neither_lent_nor_borrowed(tiny_presets, quick_runs):
    run(gan, "ours")
    with pytest.raises(InputError, match="no stage I"):
        run(gan, "c", "--stage1", "ours", "--single-stage", method="published")
