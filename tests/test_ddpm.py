import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import ddpm
from data import Labels, Layout, Split

DEMO = ddpm.PRESETS["demo"]
ONE_PIXEL = Layout(("a", "b"), ("p",), ("q",), (0,), channels=1, size=1)


def labels(n):
    return Labels(*torch.zeros(2, n, dtype=torch.long), torch.empty(n, 0))


def exact_network(predict, means, std):
    """What a perfect network outputs when each pixel is N(mean, std²), for one of these means.

    The first mean has the chance 0.3 and the second 0.7.
    """
    means, log_prior = torch.tensor(means), torch.tensor([0.3, 0.7]).log()

    def net(y_t, t, x, keep):
        signal, noise = ddpm.signal_and_noise(t)
        variance, offset = (signal * std) ** 2 + noise**2, y_t - signal * means
        chance = (log_prior - offset**2 / (2 * variance)).softmax(-1)
        y = (chance * (means + signal * std**2 * offset / variance)).sum(-1, keepdim=True)
        epsilon = (y_t - signal * y) / noise
        return epsilon if predict == "epsilon" else y

    return net


def test_the_paper_preset_has_table_11s_sizes(digits):
    s = ddpm.PRESETS["paper"]
    model = ddpm.ProReGen(digits.layout, s)
    for stage in model.mjr, model.res:
        assert sum(w.numel() for w in stage.parameters()) == pytest.approx(5.1e6, rel=0.1)


@pytest.mark.parametrize("t", [0, 300, 999])
def test_the_forward_process_has_equation_7s_mean_and_variance(t):
    alpha_bar = math.prod(1 - (1e-4 + (0.02 - 1e-4) * i / 999) for i in range(t + 1))
    y = torch.full((200_000, 1, 1, 1), 0.8)
    y_t, epsilon = ddpm.forward_process(y, torch.tensor([t]))
    assert y_t.mean() == pytest.approx(0.8 * math.sqrt(alpha_bar), abs=0.01)
    assert y_t.var() == pytest.approx(1 - alpha_bar, rel=0.02)
    signal, noise = math.sqrt(alpha_bar), math.sqrt(1 - alpha_bar)
    torch.testing.assert_close(y_t - noise * epsilon, signal * y, atol=1e-4, rtol=0)


@pytest.mark.parametrize("predict", ["epsilon", "y"])
def test_the_loss_vanishes_only_for_the_target_that_the_settings_name(predict):
    batch = Split(**vars(labels(64)), images=torch.full((64, 1, 1, 1), 255, dtype=torch.uint8))
    for output in "epsilon", "y":
        perfect = SimpleNamespace(predict=exact_network(output, [1.0, 1.0], 0))
        loss = ddpm.denoising_loss(perfect, batch, replace(DEMO, predict=predict))
        assert loss < 1e-6 if output == predict else loss > 0.5


@pytest.mark.parametrize("predict", ["epsilon", "y"])
@pytest.mark.parametrize("steps", [ddpm.T, 100], ids=["ancestral", "ddim"])
def test_the_samplers_recover_a_mixture_from_its_exact_denoiser(predict, steps):
    s = replace(DEMO, predict=predict, sample_steps=steps)
    y = ddpm.reverse_process(exact_network(predict, [-0.5, 0.5], 0.1), labels(5000), ONE_PIXEL, s)
    assert (y < 0).float().mean() == pytest.approx(0.3, abs=0.025)
    assert torch.std_mean(y[y < 0]) == pytest.approx((0.1, -0.5), abs=0.01)
    assert torch.std_mean(y[y > 0]) == pytest.approx((0.1, 0.5), abs=0.01)


@pytest.mark.parametrize("guidance, expected", [(1, 0.3), (2, 0.5)])
def test_guidance_extends_the_difference_that_the_labels_make(guidance, expected):
    def net(y_t, t, x, keep):  # the image is 0.3 given its labels, and 0.1 without
        return exact_network("y", [0.3 if keep.all() else 0.1] * 2, 0)(y_t, t, x, keep)

    y = ddpm.reverse_process(net, labels(3), ONE_PIXEL, replace(DEMO, guidance=guidance))
    assert y.flatten().tolist() == pytest.approx([expected] * 3, abs=1e-3)


def test_every_injected_feature_changes_the_output_once_its_convolution_has_moved(digits):
    model, x = ddpm.ProReGen(digits.layout, DEMO), digits.held_out[:2]
    y_t, t = torch.randn(2, 3, 28, 28), torch.tensor([100, 500])
    features = model.mjr.features(y_t, t, x, torch.ones(2, 1))

    def output(disturbed=None):
        given = [h + (i == disturbed) * torch.randn_like(h) for i, h in enumerate(features)]
        return model.res(y_t, t, ddpm.residual(model.m, x), given)

    assert len(features) == 3  # two down blocks and the middle one
    assert torch.equal(output(), output(0))
    for weight in model.res.injections.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    assert all((output() - output(i)).abs().max() > 0.01 for i in range(3))


@pytest.mark.parametrize("inject", [True, False])
def test_both_networks_get_the_same_noisy_image_unless_injection_is_off(digits, inject):
    model, seen = ddpm.ProReGen(digits.layout, replace(DEMO, inject=inject)), []
    for net in model.mjr.net, model.res.net:
        net.first.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0]))
    ddpm.denoising_loss(model, digits.train[:2], model.s)
    assert len(seen) == 1 + inject and torch.equal(seen[0], seen[-1])


@pytest.mark.parametrize("warm_start", [True, False])
def test_stage_two_starts_from_stage_one_only_on_a_warm_start(digits, warm_start):
    model = ddpm.ProReGen(digits.layout, replace(DEMO, warm_start=warm_start))
    _, stage = model.stages(digits.train)
    stage.step(stage.begin(), 0, model.s)
    first, second = (net.last[0].weight for net in (model.mjr.net, model.res.net))
    assert torch.allclose(first, second, atol=1e-3) == warm_start
