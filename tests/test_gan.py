import inspect
import math
from dataclasses import replace

import gan
import vae
from tools.rehearsal import Rehearsal

import pytest
import torch

DEMO = gan.PRESETS["demo"]


def test_the_losses_are_equation_5s_logarithms():
    real, fake = torch.tensor([0.8]).logit(), torch.tensor([0.3]).logit()
    assert gan.discriminator_loss(real, fake) == pytest.approx(-math.log(0.8) - math.log(0.7))
    assert gan.generator_loss(fake) == pytest.approx(-math.log(0.3))


def test_the_penalty_is_half_the_squared_slope():
    y = torch.rand(4, 3, requires_grad=True)
    assert gan.r1_penalty(y @ torch.tensor([1.0, 2, 2]), y).item() == pytest.approx(4.5)


def test_two_colours_leave_every_pixel_on_one_line(digits):
    y = gan.ProReGen(digits.layout, DEMO).mjr.sample(digits.train[:2]).flatten(2)
    spread = torch.linalg.svdvals(y - y.mean(2, keepdim=True))
    assert (spread[:, 1] < 1e-3 * spread[:, 0]).all()


def test_each_x1_draws_from_all_of_its_own_styles(zigzags):
    s, x = gan.preset("small", "mnistcorr"), zigzags.train.draw(2000)
    z = gan.ProReGen(zigzags.layout, s).mjr.z(x, spread=0.5)
    style = z[:, s.latent :].argmax(1)
    assert torch.equal(style // s.styles, x.x1) and len(style.unique()) == 2 * s.styles
    assert z[:, : s.latent].std() == pytest.approx(0.5, abs=0.01)


def test_spread_narrows_the_samples_z_and_not_that_of_training(digits, monkeypatch):
    drawn, forward = [], gan.Generator.forward
    monkeypatch.setattr(
        gan.Generator, "forward", lambda G, z, c: drawn.append(z.std().item()) or forward(G, z, c)
    )
    s = replace(DEMO, batch1=64, batch2=64)
    model = Rehearsal("cpu", 1).rehearse(digits.layout, digits.train, s)
    assert drawn == pytest.approx([1, 1], abs=0.04)
    model.sample(digits.train[:64])
    assert drawn[-1] == pytest.approx(DEMO.spread, abs=0.04)


def test_stage_two_is_equation_5_with_the_frozen_discriminator_alone(digits):
    s, calls = replace(DEMO, steps1=0), []
    model = gan.ProReGen(digits.layout, s)
    for net in model.mjr.G_ema, model.res.G, model.res.D, model.mjr.D:
        net.register_forward_hook(lambda net, args, out: calls.append((args[0], out)))
    gan.train(model, digits.train, s, run := Rehearsal("cpu", 1))
    (_, y_mjr), (read, y_hat), *judged = calls
    assert read is y_mjr and judged[2][0].equal(y_hat) and judged[4][0] is y_hat
    assert all(judged[i + 1][0] is judged[i][1] for i in (0, 2, 4))  # D_mjr(D_res(y))
    real, fake, again = (logits.detach().sigmoid() for _, logits in judged[1::2])
    assert run.losses[0]["loss_d"] == pytest.approx(-(real.log() + (1 - fake).log()).mean())
    assert run.losses[0]["loss_g"] == pytest.approx(-again.log().mean())


@pytest.mark.parametrize("images, penalties", [(149, 2), (150, 0)])
def test_only_a_very_small_minority_has_r1(digits, monkeypatch, images, penalties):
    calls, rare = [], digits.train[~digits.layout.is_majority(digits.train)]
    monkeypatch.setattr(gan, "r1_penalty", lambda real, y: calls.append(y) or 0)
    gan.train_heads(gan.ProReGen(digits.layout, DEMO), rare[:images], DEMO, Rehearsal("cpu", 5))
    assert len(calls) == penalties


def test_a_gate_multiplies_its_channel_by_what_the_labels_choose():
    block, h = gan.GatedBlock(3, 8, 2, DEMO), torch.randn(1, 3, 5, 5).expand(2, -1, 5, 5)
    block.W.detach()[1, 0] = 2 / DEMO.gate_boost
    plain, gated = block(h, torch.eye(2))
    assert gated[0].allclose(3 * plain[0]) and gated[1:].equal(plain[1:]) and plain[0].any()


def test_the_vae_has_the_same_head():
    for name in "GatedBlock", "Head":
        ours, theirs = (inspect.getsource(getattr(script, name)) for script in (gan, vae))
        assert ours == theirs.replace("E_res", "D_res")
