import math
from dataclasses import replace

import ddpm
from data import Labels, Layout, Split
from tools.rehearsal import Rehearsal

import pytest
import torch

DEMO = replace(ddpm.PRESETS["demo"], guidance=1.0)
TARGETS = ["v", "epsilon", "y"]
ONE_PIXEL = Layout(("a", "b"), ("p",), ("q",), (0,), channels=1, size=1)


def labels(n):
    return Labels(*torch.zeros(2, n, dtype=torch.long), torch.empty(n, 0))


def exact_network(predict, means, std):
    """A perfect network's guess at y, if each pixel is N(mean, std²) for one of these means.

    The first mean has the chance 0.3 and the second 0.7.
    """
    means, log_prior = torch.tensor(means), torch.tensor([0.3, 0.7]).log()

    def net(y_t, t, x, label_mask=1):
        signal, noise = ddpm.signal_and_noise(t)
        variance, offset = (signal * std) ** 2 + noise**2, y_t - signal * means
        chance = (log_prior - offset**2 / (2 * variance)).softmax(-1)
        y = (chance * (means + signal * std**2 * offset / variance)).sum(-1, keepdim=True)
        epsilon = (y_t - signal * y) / noise
        out = {"epsilon": epsilon, "y": y, "v": signal * epsilon - noise * y}[predict]
        return ddpm.clean_image(out, y_t, t, replace(DEMO, predict=predict))

    return net


@pytest.mark.parametrize("t", [0, 300, 999])
def test_the_noise_levels_are_equation_7s(t):
    alpha_bar = math.prod(1 - (1e-4 + (0.02 - 1e-4) * i / 999) for i in range(t + 1))
    signal, noise = map(float, ddpm.signal_and_noise(torch.tensor([t])))
    assert (signal**2, noise**2) == pytest.approx((alpha_bar, 1 - alpha_bar), rel=1e-3)


@pytest.mark.parametrize("predict", ["epsilon", "v"])
def test_the_loss_is_the_squared_error_in_what_the_network_predicts(predict):
    batch = Split(**vars(labels(64)), images=torch.full((64, 1, 1, 1), 255, dtype=torch.uint8))
    s = replace(DEMO, predict=predict)

    def off_by_a_half(y_t, t, x, label_mask):
        signal, noise = ddpm.signal_and_noise(t)
        epsilon = (y_t - signal) / noise  # Eq. 7, with y = 1
        right = {"epsilon": epsilon, "v": signal * epsilon - noise}[predict]
        return ddpm.clean_image(right + 0.5, y_t, t, s)

    assert ddpm.denoising_loss(off_by_a_half, batch, s) == pytest.approx(0.25, rel=1e-3)


def test_an_image_is_noised_as_equation_7_says():
    white = Split(**vars(labels(4000)), images=torch.full((4000, 1, 1, 1), 255, dtype=torch.uint8))
    seen = []
    ddpm.denoising_loss(lambda y_t, t, x, label_mask: seen.extend([y_t, t]) or y_t, white, DEMO)
    signal, noise = ddpm.signal_and_noise(seen[1])
    assert torch.std_mean((seen[0] - signal) / noise) == pytest.approx((1, 0), abs=0.04)


def test_photos_are_trained_at_the_levels_that_settle_their_grain():
    """A sampler's steps at levels that were never trained wipe the grain away."""
    batch = Split(**vars(labels(20_000)), images=torch.zeros(20_000, 1, 1, 1, dtype=torch.uint8))
    drawn = []
    for dataset in "cmnist", "ccifar":
        s = ddpm.preset("small", dataset)
        ddpm.denoising_loss(lambda y_t, t, x, label_mask: drawn.append(t) or y_t, batch, s)
    digits, photos = ((t < 50).float().mean() for t in drawn)
    assert digits < 0.02 and photos > 0.07


@pytest.mark.parametrize("predict, steps", [("v", ddpm.T), *((name, 200) for name in TARGETS)])
def test_the_sampler_recovers_a_mixture_from_its_exact_denoiser(predict, steps):
    s = replace(DEMO, predict=predict, sample_steps=steps)
    y = ddpm.reverse_process(exact_network(predict, [-0.5, 0.5], 0.1), labels(5000), ONE_PIXEL, s)
    assert (y < 0).float().mean() == pytest.approx(0.3, abs=0.025)
    assert torch.std_mean(y[y < 0]) == pytest.approx((0.1, -0.5), abs=0.01)
    assert torch.std_mean(y[y > 0]) == pytest.approx((0.1, 0.5), abs=0.01)


@pytest.mark.parametrize("std", [0.1, 0.2, 0.3])
def test_sixteen_steps_keep_the_strength_of_a_grain_if_they_extrapolate(std):
    def kept(s):
        net = exact_network("y", [0.0, 0.0], std)
        return ddpm.reverse_process(net, labels(20_000), ONE_PIXEL, s).std() / std

    assert kept(DEMO) == pytest.approx(1, abs=0.12)
    assert kept(replace(DEMO, extrapolate=False)) < 0.82


def test_a_thousand_steps_visit_every_level():
    seen, s = [], replace(DEMO, sample_steps=ddpm.T)
    ddpm.reverse_process(lambda y_t, t, x: seen.append(int(t)) or y_t, labels(1), ONE_PIXEL, s)
    assert seen == list(range(ddpm.T))[::-1]


@pytest.mark.parametrize("guidance, expected", [(1, 0.3), (2, 0.5)])
def test_guidance_extends_the_difference_that_the_labels_make(guidance, expected):
    def net(y_t, t, x, label_mask=1):  # the image is 0.3 given its labels, and 0.1 without
        return exact_network("y", [0.3 if label_mask else 0.1] * 2, 0)(y_t, t, x)

    s = replace(DEMO, guidance=guidance, sample_steps=1)
    y = ddpm.reverse_process(net, labels(3), ONE_PIXEL, s)
    assert y.flatten().tolist() == pytest.approx([expected] * 3, abs=1e-3)


def test_guidance_leaves_the_fine_levels_alone():
    seen, s = {0: [], 1: []}, replace(DEMO, guidance=2)
    ddpm.reverse_process(
        lambda y_t, t, x, label_mask=1: seen[label_mask].append(int(t)) or y_t,
        labels(1),
        ONE_PIXEL,
        s,
    )
    assert seen[0] == [t for t in seen[1] if t >= ddpm.FINE] and 0 < len(seen[0]) < len(seen[1])


def test_a_step_of_the_sampler_is_the_posterior_of_ho_et_al():
    t, below = torch.tensor([400]), torch.tensor([399])
    (signal, noise), (signal_b, noise_b) = map(ddpm.signal_and_noise, (t, below))
    beta = 1 - (signal / signal_b) ** 2  # their Eq. 6 and 7
    mean = (signal_b * beta * 0.5 + (1 - beta).sqrt() * noise_b**2 * 2) / noise**2
    drawn = ddpm.ancestral_step(torch.full((50_000, 1, 1, 1), 2.0), torch.tensor(0.5), t, below)
    expected = float(beta.sqrt() * noise_b / noise), float(mean)
    assert torch.std_mean(drawn) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("n, share", [(20, 0.05), (200, 0.5), (600, 1)])
def test_the_second_u_net_starts_as_the_first_and_is_slower_on_a_small_minority(digits, n, share):
    model, rare = ddpm.ProReGen(digits.layout, DEMO), ~digits.layout.is_majority(digits.held_out)
    model.m.copy_(torch.eye(10))
    ddpm.train_heads(model, digits.held_out[rare][:n], DEMO, Rehearsal("cpu", 1))
    moved = (model.res.net.position - model.mjr.net.position).abs().max().item()
    assert moved == pytest.approx(share * DEMO.lr_res * ddpm.schedule(0, DEMO.steps2), rel=0.02)
    assert model.res.net.first[1].weight.allclose(model.mjr.net.first[1].weight, atol=1e-4)


@pytest.mark.parametrize("mirror, share", [(False, 0), (True, 0.5)])
def test_half_of_the_images_are_mirrored_if_that_is_asked_for(mirror, share):
    images = torch.tensor([0, 255], dtype=torch.uint8).expand(4000, 1, 1, 2)
    s = replace(DEMO, mirror=mirror, floor=1.0)  # so that every level has the weight 1
    unmirrored = torch.tensor([-1.0, 1.0])
    loss = ddpm.denoising_loss(lambda *args: unmirrored, labels(4000).showing(images), s)
    assert loss / 4 == pytest.approx(share, abs=0.03)  # a mirrored one is off by 2 in each pixel


def test_with_kept_labels_a_rare_pair_starts_as_the_x1_that_usually_has_its_x2():
    layout = Layout(("a", "b"), tuple("pqr"), tuple("uv"), (1, 0, 0), channels=1, size=28)
    model = ddpm.ProReGen(layout, s := replace(DEMO, keep_labels=True))
    model.m.copy_(torch.eye(2)[list(layout.pairing)])
    model.res.start_from(model.mjr.net, model.m, s)
    y_t, t = torch.randn(2, 1, 28, 28), torch.tensor([100])
    rare = layout.asking_for(torch.tensor([3, 0]))  # (q, v) and (p, u)
    usual = torch.tensor([[1, 0, 0], [0, 0.5, 0.5]])  # v goes with p, and u with both q and r
    assert model.predict(y_t, t, rare).allclose(model.mjr.net(y_t, t, usual), atol=1e-5)
