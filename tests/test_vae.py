import math
from dataclasses import replace

import data
import vae
from beyond import published
from support import asking
from tools.rehearsal import Rehearsal

import pytest
import torch
from torch.distributions import Normal, kl_divergence


def test_the_kl_term_equals_torchs():
    mu, log_var = torch.randn(2, 5, 16)
    expected = kl_divergence(Normal(mu, (log_var / 2).exp()), Normal(0, 1)).sum(1)
    torch.testing.assert_close(vae.kl_divergence(mu, log_var), expected)


def test_the_decoder_is_trained_on_draws_from_the_posterior(digits, monkeypatch):
    model, drawn = vae.ProReGen(digits.layout, vae.PRESETS["demo"]), []
    posterior = torch.tensor([3.0, 2 * torch.tensor(0.5).log()]).repeat_interleave(16)
    monkeypatch.setattr(model, "encode", lambda y, x: posterior.expand(len(y), -1))
    monkeypatch.setattr(model, "decode", lambda z, x: drawn.append(z) or torch.zeros(()))
    vae.elbo_terms(model, digits.train[:500], model.mjr.s)
    assert torch.std_mean(drawn[0]) == pytest.approx((0.5, 3), abs=0.02)


def test_samples_come_from_the_prior_and_never_from_the_encoders(digits, monkeypatch):
    model, drawn = vae.ProReGen(digits.layout, vae.PRESETS["demo"]).eval(), []
    model.mjr.G.register_forward_pre_hook(lambda net, inputs: drawn.append(inputs[0]))
    model.mjr.E = model.res["E"] = None
    with torch.no_grad():
        model.sample(digits.held_out[:300])
    assert torch.std_mean(drawn[0]) == pytest.approx((model.mjr.s.spread, 0), abs=0.05)


def test_the_error_rewards_a_dim_images_progress_as_a_bright_ones(digits):
    model, batch = vae.ProReGen(digits.layout, vae.PRESETS["demo"]), digits.train[:2]

    def cost(off):
        model.decode = lambda z, x: data.to_float(batch.images) + off
        return vae.elbo_terms(model, batch, model.mjr.s)[0].item()

    assert (cost(0.2) - cost(0.1), cost(0.8) - cost(0.4)) == pytest.approx([math.log(2)] * 2, 0.01)


@pytest.mark.parametrize("dataset", ["mnistcorr", "ccifar", "photos/"])
def test_a_faint_guess_at_a_thin_mark_costs_less_than_leaving_it_out(digits, dataset):
    """Until z says where the mark lies, such a guess is all that the decoder can make."""
    s = vae.preset("demo", dataset)
    model, batch = vae.ProReGen(digits.layout, s), digits.train[:10]
    batch = replace(batch, images=torch.zeros_like(batch.images))
    for row, image in enumerate(batch.images):
        image[:, row] = 255

    def cost(brightness):
        guess = torch.full(batch.images.shape, -1.0)
        guess[:, :, :10] += 2 * brightness
        model.decode = lambda z, x: guess
        return vae.elbo_terms(model, batch, s)[0].item()

    assert cost(0.1) < cost(0) - 0.01


@pytest.mark.parametrize("method", ["proregen", "published"])
def test_each_stage_descends_on_the_error_plus_beta_times_the_kl_term(digits, monkeypatch, method):
    s = vae.PRESETS["demo"] if method == "proregen" else published.preset("vae", "demo", "cmnist")
    descended, betas = [], (s.beta, getattr(s, "beta_res", s.beta))
    monkeypatch.setattr(vae, "descend", lambda optimiser, loss, lr: descended.append(loss.item()))
    (run := Rehearsal("cpu", 1)).rehearse(digits.layout, digits.train, s)
    terms = zip(run.losses, betas, strict=True)
    assert descended == pytest.approx([float(t["error"] + beta * t["kl"]) for t, beta in terms])
    assert all(t["kl"] > 0.01 for t in run.losses)


def test_g_res_applies_gamma_and_e_res_undoes_it_for_the_frozen_encoder(digits):
    model, x = (
        vae.ProReGen(digits.layout, vae.PRESETS["demo"]),
        asking.request(digits.layout, 7, 3, 2),
    )
    model.m.copy_(torch.eye(10))
    calls = {}
    for name, net in {**model.res, "E_mjr": model.mjr.E, "G_mjr": model.mjr.G}.items():
        net.register_forward_hook(
            lambda net, args, out, name=name: calls.update({name: (*args, out)})
        )
    vae.elbo_terms(model, data.Split(**vars(x), images=digits.train.images[:2]), model.mjr.s)
    assert calls["G"][1].equal(vae.residual(model.m, x)) and calls["E"][1].equal(calls["G"][1])
    assert calls["E_mjr"][0] is calls["E"][-1] and calls["G"][0] is calls["G_mjr"][-1]


def test_a_pixel_that_is_pushed_out_of_range_can_come_back():
    y = torch.tensor([-3.0, 0.5], requires_grad=True)
    vae.within_range(y).sum().backward()
    assert y.grad.tolist() == pytest.approx([0.2, 1])
