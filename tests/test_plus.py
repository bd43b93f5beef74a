"""ProReGen+: its heads, its losses, and the runs that it shares with the scripts."""

from dataclasses import replace

import data
import ddpm
import gan
import metrics
from beyond import plus, plus_ddpm, plus_gan
from data import Labels
from support import asking, runs
from tools.rehearsal import Rehearsal

import pytest
import torch
from helpers import changed, run

GAN = plus.preset("gan", "demo", "cmnist")
DDPM = replace(plus.preset("ddpm", "demo", "cmnist"), guidance=1.0)


@pytest.mark.parametrize("name", plus.FAMILIES)
def test_the_heads_begin_by_changing_nothing(name, digits):
    model = plus.FAMILIES[name].Model(digits.layout, plus.preset(name, "demo", "cmnist")).eval()
    model.m.copy_(torch.eye(10))
    asked = asking.request(digits.layout, 7, 3, 4)
    ours, backbones = (metrics.generate(net.sample, asked, 0, "cpu") for net in (model, model.mjr))
    assert (ours.images.int() - backbones.images).abs().max() <= 1


def test_stage_two_meets_no_more_of_a_pair_than_per_pair(family, quick_runs, monkeypatch):
    seen, draw = [], data.Labels.draw
    monkeypatch.setattr(data.Labels, "draw", lambda x, n: seen.append(x) or draw(x, n))
    run(family, "a", "--corr", "0.94", "--per-pair", "2", method="plus")  # a pair has 2 or 3
    counts = (10 * seen[-1].x1 + seen[-1].x2).unique(return_counts=True)[1]
    assert counts.tolist() == [2] * 90


@pytest.mark.parametrize("relativistic", [True, False])
def test_a_relativistic_loss_ignores_an_offset_in_the_scores(digits, monkeypatch, relativistic):
    s, losses = replace(GAN, steps1=0, relativistic=relativistic), []
    forward = plus_gan.ResidualDiscriminator.forward
    for offset in 0, 5:
        monkeypatch.setattr(
            plus_gan.ResidualDiscriminator, "forward", lambda *a, by=offset: forward(*a) + by
        )
        (run := Rehearsal("cpu", 1)).rehearse(digits.layout, digits.train, s)
        losses.append(torch.stack(list(run.losses[0].values())))
    assert torch.allclose(*losses, atol=1e-3) == relativistic


def test_the_frozen_discriminator_judges_the_image_that_d_res_makes(digits):
    D_res, x, judged = plus_gan.ResidualDiscriminator(digits.layout, GAN), digits.train[:2], []
    args = data.to_float(x.images), gan.residual(torch.eye(10).roll(1, 0), x), x
    torch.nn.init.normal_(D_res.to_pixels.weight)
    torch.nn.init.constant_(D_res.frozen_weight, 2)
    low, high = (D_res(*args, lambda y, logit=logit: judged.append(y) or logit) for logit in (0, 5))
    torch.testing.assert_close(high - low, torch.tensor([[0.3 * 2 * 5, 0]] * 2))
    assert (judged[0] - args[0]).abs().mean() > 0.01


@pytest.mark.parametrize("is_asked", [True, False])
def test_g_res_learns_from_the_frozen_discriminator_unless_that_is_ablated(digits, is_asked):
    s, learnt = replace(GAN, steps1=0, frozen_discriminator=is_asked), []
    for sign in 1, -1:
        torch.manual_seed(0)
        model = plus_gan.Model(digits.layout, s)
        torch.nn.init.ones_(model.res.D.frozen_weight)
        model.mjr.D.score.weight.detach().mul_(100 * sign)
        plus.train(model, digits.train, s, Rehearsal("cpu", 1))
        learnt.append(model.res.G.to_pixels.weight.sign())  # Adam's first step is the sign
    assert (learnt[0] != learnt[1]).float().mean() > 0.2 if is_asked else torch.equal(*learnt)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_an_error_in_m_moves_that_share_of_x1_and_no_x2(digits, share):
    x = digits.train.draw(32)
    wrong = plus_gan.misread(x, share, 10)
    assert (wrong.x1 != x.x1).sum() == 32 * share and wrong.x2.equal(x.x2)


@pytest.mark.parametrize("blocks", [1, 2])
def test_one_block_sees_only_a_patch(digits, blocks):
    trunk, y = (
        plus_gan.Trunk(digits.layout, replace(GAN, head_blocks=blocks), 8),
        torch.rand(1, 3, 28, 28),
    )
    trunk.add_context(trunk.patches(y.requires_grad_()))[0, :, 14, 14].sum().backward()
    assert (y.grad[0, 0].count_nonzero() == 9) == (blocks == 1)


def test_the_head_adds_the_noise_of_the_x2_that_is_asked_for(digits):
    head, x = plus_gan.ResidualGenerator(digits.layout, GAN), digits.layout.every_pair(1)[1:4]
    head.noise_scales.detach()[1, 0] = head.noise_scales.detach()[2, 1] = 0.1
    even, specks, plain = head(torch.zeros(3, 3, 28, 28), gan.residual(torch.eye(10), x), x)
    assert even.std().item() == pytest.approx(0.1, abs=0.01) and not plain.any()
    assert specks.abs().median() < even.abs().median() / 2 and specks.max() > 2 * even.max()


def test_d_res_is_rewarded_for_real_images_and_g_res_for_fakes(digits, monkeypatch):
    s, seen, forward = replace(GAN, steps1=0, r1=0), [], plus_gan.ResidualDiscriminator.forward
    monkeypatch.setattr(
        plus_gan.ResidualDiscriminator, "forward", lambda *a: seen.append(forward(*a)) or seen[-1]
    )
    (run := Rehearsal("cpu", 1)).rehearse(digits.layout, digits.train, s)
    real, fake, fake_again = (logits.detach() for logits in seen)
    assert run.losses[0]["loss_d"] == pytest.approx(-2 * (real - fake).sigmoid().log().mean())
    assert run.losses[0]["loss_g"] == pytest.approx(-(fake_again - real).sigmoid().log().mean())


@pytest.mark.parametrize("predict", ["v", "epsilon", "y"])
def test_the_tint_is_given_a_guess_at_y_whatever_the_network_predicts(digits, predict):
    model, given = plus_ddpm.Model(digits.layout, replace(DDPM, predict=predict)), []
    model.res["tint"].register_forward_pre_hook(lambda net, inputs: given.append(inputs[0]))
    x, y_t, t = digits.train[:2], torch.randn(2, 3, 28, 28), torch.tensor([300])
    model.predict(y_t, t, x)
    raw = model.mjr.net(y_t, t, model.mjr.c(x))
    torch.testing.assert_close(given[0], ddpm.clean_image(raw, y_t, t, model.s))


def test_a_hidden_x1_reaches_the_guess_only_as_a_change_of_colour(digits):
    model = plus_ddpm.Model(digits.layout, DDPM)
    model.m.copy_(torch.eye(10))
    for weight in model.res.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    x, tinted = Labels(torch.tensor([1, 2]), torch.tensor([3, 3]), torch.empty(2, 0)), []
    y_t, t = torch.randn(1, 3, 28, 28).expand(2, -1, -1, -1), torch.tensor([300])
    model.res["tint"].register_forward_hook(lambda net, args, out: tinted.append((args[0], out)))
    model.predict(y_t, t, x, label_mask=0), model.predict(y_t, t, x)
    (hidden, change), (shown, _) = tinted
    assert torch.allclose(*hidden, atol=1e-4) and not torch.allclose(*shown, atol=0.1)
    # One 3 × 3 matrix, the same at every pixel, accounts for all that the tint does.
    pixels, change = (hidden + 1).flatten(2).mT.double(), change.flatten(2).mT.double()
    assert torch.allclose(pixels @ torch.linalg.lstsq(pixels, change).solution, change, atol=1e-4)
    assert not torch.allclose(*change, atol=0.01)


@pytest.mark.parametrize("inject", [True, False])
def test_stage_two_builds_on_every_frozen_block_and_leaves_the_majority_alone(zigzags, inject):
    model = plus_ddpm.Model(zigzags.layout, replace(DDPM, inject=inject))
    model.m.copy_(torch.eye(2))
    for weight in model.res.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    x, t = zigzags.layout.every_pair(1), torch.tensor([300])
    y_t, is_majority = torch.randn(4, 1, 28, 28), zigzags.layout.is_majority(x)
    out = model.predict(y_t, t, x)
    assert (out == model.mjr.predict(y_t, t, x)).flatten(1).all(1).equal(is_majority)
    out[~is_majority].sum().backward()
    used = [
        any(w.grad is not None and w.grad.any() for w in b.parameters())
        for b in model.mjr.net.blocks()
    ]
    assert used == [inject] * 5


@pytest.mark.parametrize("n, share", [(50, 0.1), (250, 0.5), (600, 1)])
def test_only_the_adapters_slow_down_on_a_small_minority(digits, n, share):
    model, run = plus_ddpm.Model(digits.layout, DDPM), Rehearsal("cpu", 1)
    rare = digits.held_out[~digits.layout.is_majority(digits.held_out)]
    model.m.copy_(torch.eye(10))
    plus_ddpm.train_heads(model, rare[:n], DDPM, run)
    # Adam's first step is as long as the rate, and these weights start at zero.
    tint, grain, adapter = model.res["tint"], model.res["grain"], model.res["adapters"][0]
    moved = [part.write.weight.abs().max().item() for part in (tint, grain, adapter)]
    rate = DDPM.lr_res * ddpm.schedule(0, DDPM.steps2)
    assert moved == pytest.approx([rate, rate, share * rate], rel=0.01)


def test_the_grain_learns_what_a_smooth_guess_leaves_out(digits):
    torch.manual_seed(0)
    grain, c, t = plus_ddpm.Grain(digits.layout, 1), torch.ones(8, 1), torch.tensor([20])
    optimiser, (signal, noise) = (
        torch.optim.Adam(grain.parameters(), 0.02),
        ddpm.signal_and_noise(t),
    )
    for _ in range(100):
        y, epsilon = 0.2 * torch.randn(8, 3, 8, 8), torch.randn(8, 3, 8, 8)
        error = (grain(0 * y, signal * y + noise * epsilon, t, c) - y).square().mean()
        optimiser.zero_grad(), error.backward(), optimiser.step()
    least = 1 / (1 / 0.2**2 + (signal / noise) ** 2)  # the posterior's variance
    assert error < 1.2 * least < 0.2**2 / 4


def test_each_stage_two_borrows_the_stage_one_of_each_other(tiny_presets, quick_runs):
    first = {"weights": runs.stage_one(run(gan, "0", method="plus"))}
    for i, method in enumerate(["proregen", "published", "plus", "published", "proregen", "plus"]):
        state = run(gan, str(i + 1), "--stage1", str(i), method=method)
        assert state["settings"]["method"] == method and not changed(first, state)


@pytest.mark.parametrize(
    "method, corr, is_named",
    [("proregen", "0.98", True), ("proregen", "0.95", False), ("plus", "0.98", False)],
)
def test_a_tiny_minority_names_it_before_the_training(
    tiny_presets, quick_runs, capsys, method, corr, is_named
):
    run(gan, "a", "--corr", corr, method=method)
    before = capsys.readouterr().out.partition("stage I")[0]
    assert ("72 images. ProReGen+ needs fewer: python -m beyond.plus" in before) == is_named
