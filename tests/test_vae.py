import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

import data
import vae


def test_the_kl_term_equals_torchs():
    mu, log_var = torch.randn(2, 5, 16)
    expected = kl_divergence(Normal(mu, (log_var / 2).exp()), Normal(0, 1)).sum(1)
    torch.testing.assert_close(vae.kl_divergence(mu, log_var), expected)


def test_the_decoder_is_trained_on_draws_from_the_posterior(digits, monkeypatch):
    model, drawn = vae.ProReGen(digits.layout, vae.PRESETS["demo"]), []
    posterior = torch.tensor([3.0, 2 * torch.tensor(0.5).log()]).repeat_interleave(16)
    monkeypatch.setattr(model, "encode", lambda y, x: posterior.expand(len(y), -1))
    monkeypatch.setattr(model, "decode", lambda z, x: drawn.append(z) or torch.zeros(()))
    vae.elbo_terms(model, digits.train[:500])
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
        return vae.elbo_terms(model, batch)[0].item()

    assert (cost(0.2) - cost(0.1), cost(0.8) - cost(0.4)) == pytest.approx([math.log(2)] * 2, 0.01)
