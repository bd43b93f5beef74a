import math
from dataclasses import replace

import data
import gan
from tools.rehearsal import Rehearsal

import pytest
import torch

DEMO = gan.PRESETS["demo"]


def test_the_losses_are_equation_5s_logarithms():
    real, fake = torch.tensor([0.8]).logit(), torch.tensor([0.3]).logit()
    assert gan.discriminator_loss(real, fake) == pytest.approx(-math.log(0.8) - math.log(0.7))
    assert gan.generator_loss(fake) == pytest.approx(-math.log(0.3))


@pytest.mark.parametrize("relativistic", [True, False])
def test_a_relativistic_loss_ignores_an_offset_in_the_scores(digits, monkeypatch, relativistic):
    s, losses = replace(DEMO, steps1=0, relativistic=relativistic), []
    forward = gan.ResidualDiscriminator.forward
    for offset in 0, 5:
        monkeypatch.setattr(
            gan.ResidualDiscriminator, "forward", lambda *a, by=offset: forward(*a) + by
        )
        (run := Rehearsal("cpu", 1)).rehearse(digits.layout, digits.train, s)
        losses.append(torch.stack(list(run.losses[0].values())))
    assert torch.allclose(*losses, atol=1e-3) == relativistic


def test_the_penalty_is_half_the_squared_slope():
    y = torch.rand(4, 3, requires_grad=True)
    assert gan.r1_penalty(y @ torch.tensor([1.0, 2, 2]), y).item() == pytest.approx(4.5)


def test_the_frozen_discriminator_judges_the_image_that_d_res_makes(digits):
    D_res, x, judged = gan.ResidualDiscriminator(digits.layout, DEMO), digits.train[:2], []
    args = data.to_float(x.images), gan.residual(torch.eye(10).roll(1, 0), x), x
    torch.nn.init.normal_(D_res.to_pixels.weight)
    torch.nn.init.constant_(D_res.frozen_weight, 2)
    low, high = (D_res(*args, lambda y, logit=logit: judged.append(y) or logit) for logit in (0, 5))
    torch.testing.assert_close(high - low, torch.tensor([[0.3 * 2 * 5, 0]] * 2))
    assert (judged[0] - args[0]).abs().mean() > 0.01


@pytest.mark.parametrize("is_asked", [True, False])
def test_g_res_learns_from_the_frozen_discriminator_unless_that_is_ablated(digits, is_asked):
    s, learnt = replace(DEMO, steps1=0, frozen_discriminator=is_asked), []
    for sign in 1, -1:
        torch.manual_seed(0)
        model = gan.ProReGen(digits.layout, s)
        torch.nn.init.ones_(model.res.D.frozen_weight)
        model.mjr.D.score.weight.detach().mul_(100 * sign)
        gan.train(model, digits.train, s, Rehearsal("cpu", 1))
        learnt.append(model.res.G.to_pixels.weight.sign())  # Adam's first step is the sign
    assert (learnt[0] != learnt[1]).float().mean() > 0.2 if is_asked else torch.equal(*learnt)


def test_two_colours_leave_every_pixel_on_one_line(digits):
    y = gan.ProReGen(digits.layout, DEMO).mjr.sample(digits.train[:2]).flatten(2)
    spread = torch.linalg.svdvals(y - y.mean(2, keepdim=True))
    assert (spread[:, 1] < 1e-3 * spread[:, 0]).all()


def test_a_pixel_that_is_pushed_out_of_range_can_come_back():
    y = torch.tensor([-3.0, 0.5], requires_grad=True)
    gan.within_range(y).sum().backward()
    assert y.grad.tolist() == pytest.approx([0.2, 1])


def test_each_x1_draws_from_all_of_its_own_styles(zigzags):
    s, x = gan.preset("small", "mnistcorr"), zigzags.train.draw(2000)
    z = gan.ProReGen(zigzags.layout, s).mjr.z(x, spread=0.5)
    style = z[:, s.latent :].argmax(1)
    assert torch.equal(style // s.styles, x.x1) and len(style.unique()) == 2 * s.styles
    assert z[:, : s.latent].std() == pytest.approx(0.5, abs=0.01)


def test_spread_narrows_the_samples_z_and_not_stage_ones(digits, monkeypatch):
    drawn, forward = [], gan.Generator.forward
    monkeypatch.setattr(
        gan.Generator, "forward", lambda G, z, c: drawn.append(z.std().item()) or forward(G, z, c)
    )
    Rehearsal("cpu", 1).rehearse(digits.layout, digits.train, replace(DEMO, batch1=64, batch2=64))
    assert drawn == pytest.approx([1, DEMO.spread], abs=0.04)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_an_error_in_m_moves_that_share_of_x1_and_no_x2(digits, share):
    x = digits.train.draw(32)
    wrong = gan.misread(x, share, 10)
    assert (wrong.x1 != x.x1).sum() == 32 * share and wrong.x2.equal(x.x2)


@pytest.mark.parametrize("blocks", [1, 2])
def test_one_block_sees_only_a_patch(digits, blocks):
    trunk, y = (
        gan.Trunk(digits.layout, replace(DEMO, head_blocks=blocks), 8),
        torch.rand(1, 3, 28, 28),
    )
    trunk.add_context(trunk.patches(y.requires_grad_()))[0, :, 14, 14].sum().backward()
    assert (y.grad[0, 0].count_nonzero() == 9) == (blocks == 1)


def test_the_head_adds_the_noise_of_the_x2_that_is_asked_for(digits):
    head, x = gan.ResidualGenerator(digits.layout, DEMO), data.every_pair(digits.layout, 1)[1:4]
    head.noise_scales.detach()[1, 0] = head.noise_scales.detach()[2, 1] = 0.1
    even, specks, plain = head(torch.zeros(3, 3, 28, 28), gan.residual(torch.eye(10), x), x)
    assert even.std().item() == pytest.approx(0.1, abs=0.01) and not plain.any()
    assert specks.abs().median() < even.abs().median() / 2 and specks.max() > 2 * even.max()


def test_d_res_is_rewarded_for_real_images_and_g_res_for_fakes(digits, monkeypatch):
    s, seen, forward = replace(DEMO, steps1=0, r1=0), [], gan.ResidualDiscriminator.forward
    monkeypatch.setattr(
        gan.ResidualDiscriminator, "forward", lambda *a: seen.append(forward(*a)) or seen[-1]
    )
    (run := Rehearsal("cpu", 1)).rehearse(digits.layout, digits.train, s)
    real, fake, fake_again = (logits.detach() for logits in seen)
    assert run.losses[0]["loss_d"] == pytest.approx(-2 * (real - fake).sigmoid().log().mean())
    assert run.losses[0]["loss_g"] == pytest.approx(-(fake_again - real).sigmoid().log().mean())
