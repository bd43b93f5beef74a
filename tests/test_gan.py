import math
from dataclasses import replace

import pytest
import torch

import data
import gan


def size(net):
    return sum(weight.numel() for weight in net.parameters())


def test_the_paper_preset_has_the_sizes_of_tables_7_and_11(digits):
    model = gan.ProReGen(digits.layout, gan.PRESETS["paper"])
    assert (size(model.res.G), size(model.res.D)) == (27_075, 24_195)
    assert size(model.mjr.G) == pytest.approx(2.5e6, rel=0.1)
    assert size(model.mjr.D) == pytest.approx(674e3, rel=0.1)


def test_the_losses_are_equation_5s_logarithms():
    real, fake = torch.tensor([0.8]).logit(), torch.tensor([0.3]).logit()
    assert gan.discriminator_loss(real, fake) == pytest.approx(-math.log(0.8) - math.log(0.7))
    assert gan.generator_loss(fake) == pytest.approx(-math.log(0.3))


def test_the_relativistic_loss_ignores_an_offset_that_both_scores_share():
    real, fake = torch.tensor([2.0, 50.0]), torch.tensor([1.0, 49.0])
    assert gan.relativistic_loss(real, fake) == pytest.approx(math.log(1 + math.exp(-1)))


def test_two_colours_leave_every_pixel_on_one_line(digits):
    y = gan.ProReGen(digits.layout, gan.PRESETS["demo"]).mjr.generate(digits.train[:2]).flatten(2)
    spread = torch.linalg.svdvals(y - y.mean(2, keepdim=True))
    assert (spread[:, 1] < 1e-3 * spread[:, 0]).all()


def test_a_pixel_that_is_pushed_out_of_range_can_come_back():
    y = torch.tensor([-3.0, 0.5], requires_grad=True)
    gan.within_range(y).sum().backward()
    assert gan.within_range(y).tolist() == [-1, 0.5] and y.grad.tolist() == pytest.approx([0.1, 1])


def test_a_mismatch_is_a_real_image_under_another_x2(digits):
    s = replace(gan.PRESETS["demo"], tint=0.0)
    model, batch, seen = gan.ProReGen(digits.layout, s), digits.train.draw(16), []
    model.res.D.register_forward_pre_hook(lambda net, inputs: seen.append(inputs))
    gan.step(model, batch, *model.res.optimisers(), 1e-3, 1e-3)
    (real, _, right), _, (again, _, wrong), _ = seen
    assert torch.equal(real, again) and torch.equal(right.x1, wrong.x1)
    assert (right.x2 != wrong.x2).all()


def test_a_new_colour_is_free_and_a_flooded_ground_is_not(digits):
    y = data.to_float(digits.train.images[:8])
    assert gan.shape_change(y, (y.flip(1) + 1) / 2 - 1) == pytest.approx(0, abs=1e-5)
    assert gan.shape_change(y, y.clamp(min=0)) > 0.4


def test_a_tinted_decoy_has_the_real_images_labels_shape_and_ground(digits):
    x = digits.train[:200]
    y = data.to_float(x.images)
    decoy, labels = gan.decoys(y, x, digits.layout, 0.15)
    is_ground = (y == -1).all(1, keepdim=True).expand_as(y)
    assert labels is x and (decoy[is_ground] == -1).all() and gan.shape_change(y, decoy) < 1e-3
    assert (decoy - y)[~is_ground].std() == pytest.approx(0.2, abs=0.08)


def test_each_x1_draws_from_all_of_its_own_styles(zigzags):
    s, x = gan.preset("small", "mnistcorr"), zigzags.train.draw(2000)
    z = gan.ProReGen(zigzags.layout, s).mjr.z(x, spread=0.5)
    style = z[:, s.latent :].argmax(1)
    assert torch.equal(style // s.styles, x.x1) and len(style.unique()) == 2 * s.styles
    assert z[:, : s.latent].std() == pytest.approx(0.5, abs=0.01)


def test_spread_narrows_the_samples_z_and_not_stage_ones(digits):
    backbone, drawn = gan.ProReGen(digits.layout, gan.PRESETS["demo"]).mjr, []
    for net in backbone.G, backbone.G_ema:
        net.register_forward_pre_hook(lambda net, inputs: drawn.append(inputs[0].std().item()))
    backbone.generate(digits.train[:200]), backbone.sample(digits.train[:200])
    assert drawn == pytest.approx([1, backbone.s.spread], abs=0.03)


def test_columns_reach_the_head_only_along_a_zigzag(zigzags):
    head, seen = gan.ProReGen(zigzags.layout, gan.preset("small", "mnistcorr")).res.G, []
    head.blocks[0].register_forward_pre_hook(lambda net, inputs: seen.append(inputs[0][:, 3:]))
    x = zigzags.train.draw(32)
    head(data.to_float(x.images), torch.zeros(32, 2), x)
    on_a_line = zigzags.layout.reach(x).bool() & (x.x2 == 1)[:, None, None, None]
    assert torch.equal(seen[0].any(1, keepdim=True), on_a_line) and on_a_line.any()


def test_relativistic_heads_leave_stage_one_with_equation_5(zigzags, monkeypatch):
    model, calls = gan.ProReGen(zigzags.layout, gan.preset("demo", "mnistcorr")), []
    monkeypatch.setattr(gan, "relativistic_loss", lambda a, b: calls.append(1) or (b - a).mean())
    gan.step(model.mjr, zigzags.train.draw(4), *model.mjr.optimisers(), 1e-3, 1e-3)
    assert not calls
    gan.step(model, zigzags.train.draw(4), *model.res.optimisers(), 1e-3, 1e-3)
    assert len(calls) == 2
