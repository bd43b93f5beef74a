"""Causal-cHVAE and CausalGAN: that each part of them acts, and their runs from end to end."""

import math
from dataclasses import replace
from pathlib import Path

import baselines
import data
import vae
from support import runs
from support.errors import InputError
from tools.rehearsal import Rehearsal

import pytest
import torch
from torch.distributions import Normal, kl_divergence

FLAGS = ["--dataset", "mnistcorr", "--preset", "demo", "--corr", "0.95", "--device", "cpu"]
CAUSAL = ["chvae", "causalgan"]


def build(method, dataset):
    s = replace(baselines.script(method, None).preset("demo", "cmnist"), batch1=8, batch2=8)
    return baselines.METHODS[method](dataset.layout, s)


def adams(*nets):
    return list(map(vae.adam, nets))


def gan_optimisers(model):
    return adams(model.mjr.D, model.mjr.labeler, model.mjr.anti_labeler, model.mjr.G)


def run(method, out, *flags):
    baselines.main([*FLAGS, "--method", method, "--out", out, "--steps2", "4", *flags])
    return runs.load_checkpoint(Path(out))["weights"]


def differing(a, b):
    return {name for name in a if not torch.equal(a[name], b[name])}


def test_a_counterfactual_returns_its_input_unless_an_attribute_changes(digits):
    hvae, x = baselines.HVAE(digits.layout, vae.PRESETS["demo"]), digits.train.draw(8)
    y, pa = data.to_float(x.images), baselines.condition(x, digits.layout)
    zs, u, _ = hvae.abduct(y, pa)
    assert [z.shape[-1] for z in zs] == [1, 7, 14]
    torch.testing.assert_close(hvae.counterfactual(zs, u, pa), y)
    other = baselines.condition(replace(x, x2=(x.x2 + 1) % 10), digits.layout)
    assert (hvae.counterfactual(zs, u, other) - y).abs().amax((1, 2, 3)).min() > 0.01


def test_the_free_energy_is_the_negative_elbo_under_the_prior_that_is_sampled(digits, monkeypatch):
    hvae, x = baselines.HVAE(digits.layout, vae.PRESETS["demo"]), digits.train.draw(4)
    y, pa = data.to_float(x.images), baselines.condition(x, digits.layout)
    offsets = []
    for level in hvae.levels:
        level.posterior.register_forward_hook(lambda net, inputs, out: offsets.append(out))
    zs, _, energy = hvae.abduct(y, pa)

    priors = []  # as from_prior finds them, with no parents, when it happens to draw these latents

    def draw(mu, log_var):
        priors.append(Normal(mu, (log_var / 2).exp()))
        return zs[len(priors) - 1]

    monkeypatch.setattr(baselines, "draw_normal", draw)
    hvae.from_prior(4)
    total = -Normal(*hvae.decode(zs, pa)).log_prob(y).sum()
    for p, (shift, log_var) in zip(priors, (out.chunk(2, dim=1) for out in offsets), strict=True):
        total += kl_divergence(
            Normal(p.mean + p.stddev * shift, p.stddev * (log_var / 2).exp()), p
        ).sum()
    torch.testing.assert_close(energy, total / y.numel() - math.log(2 * math.pi) / 2)


@pytest.mark.parametrize("epsilon, rises", [(-10, True), (10, False)])
def test_lambda_rises_only_while_the_free_energy_is_above_epsilon(digits, epsilon, rises):
    model = build("chvae", digits)
    model.mjr.hvae.epsilon.fill_(epsilon)
    optimisers, batch = adams(model.tuned, model.lagrange), digits.train[:8]
    lambdas = [model.finetune(batch, optimisers, i)["lambda"].item() for i in range(2)]
    assert lambdas == pytest.approx([0.01, 0.02] if rises else [0, 0], abs=1e-3)


def test_fine_tuning_changes_one_attribute_at_a_time(zigzags, monkeypatch):
    model = build("chvae", zigzags)
    batch, asked, loss = zigzags.held_out.draw(16), [], model.mjr.classify.loss
    monkeypatch.setattr(model.mjr.classify, "loss", lambda y, x: asked.append(x) or loss(y, x))
    for i in range(2):
        model.finetune(batch, adams(model.tuned, model.lagrange), i)
    kept = [[torch.equal(vars(x)[k], vars(batch)[k]) for k in ("x1", "x2", "extra")] for x in asked]
    assert kept == [[True, False, False], [False, True, True]]


def test_fine_tuning_builds_on_the_run_before_it_and_leaves_the_classifiers(
    tiny_presets, hasty_oracle, quick_runs
):
    before, after = run("chvae", "before", "--steps2", "0"), run("chvae", "after")
    moved = differing(before, after)
    assert "tuned.last.1.weight" in moved and not any(name.startswith("mjr.") for name in moved)
    start, tuned = after["mjr.hvae.last.1.weight"], after["tuned.last.1.weight"]
    assert 0 < (tuned - start).abs().max() < 1e-3  # four steps away from stage I's weights
    assert not differing(after, run("chvae", "borrowed", "--stage1", "before"))


def test_the_anti_labelers_weight_decays_and_so_does_its_pull_on_the_generator(zigzags):
    assert baselines.anti_weight(3000, 100_000) == pytest.approx(1 / math.e)

    def pull(i):
        """How far the generator's loss moves when the anti-labeler's is raised by 1."""
        losses = []
        for raised in 0, 1:
            torch.manual_seed(0)
            model = build("causalgan", zigzags)
            loss = model.mjr.anti_labeler.loss
            model.mjr.anti_labeler.loss = lambda y, x, loss=loss, by=raised: loss(y, x) + by
            losses.append(model.learn(zigzags.train[:8], gan_optimisers(model), i)["loss_g"].item())
        return losses[1] - losses[0]

    s = build("causalgan", zigzags).s
    steps = s.steps1 + s.steps2
    pulls = [pull(round(share * steps)) for share in (0, 0.03, 0.5)]
    assert pulls == pytest.approx([-1, -1 / math.e, 0], abs=1e-4)


def test_causalgans_discriminator_has_no_labels_and_each_labeler_its_own_images(zigzags):
    model = build("causalgan", zigzags)
    batch, seen = zigzags.train.draw(8), {}
    for name in "labeler", "anti_labeler":
        getattr(model.mjr, name).x1.register_forward_pre_hook(
            lambda net, inputs, name=name: seen.setdefault(name, inputs[0])
        )
    model.learn(batch, gan_optimisers(model), 0)
    real = data.to_float(batch.images)
    assert torch.equal(seen["labeler"], real) and not torch.equal(seen["anti_labeler"], real)
    assert model.mjr.D.score.out_features == 1


@pytest.mark.parametrize("method", CAUSAL)
def test_the_classifiers_learn_from_the_biased_set(zigzags, method):
    model, seen = build(method, zigzags), []
    model.learn = model.pretrain = model.finetune = lambda x, *rest: seen.append(x) or {}
    model.fit(zigzags.train, Rehearsal("cpu", 500))
    share = torch.cat(list(map(zigzags.layout.is_majority, seen))).float().mean()
    assert share == pytest.approx(0.95, abs=0.02)


def test_a_classifier_that_takes_the_shortcut_is_shown_up_on_the_minority(judge):
    def by_colour(y):
        colour = judge.oracle(y)[1]
        return colour, colour

    scores = judge.accuracy(by_colour)
    assert scores["majority"] == {"x1": 1, "x2": 1, "n_judged": 100}
    assert scores["minority"] == {"x1": 0, "x2": 1, "n_judged": 900}


@pytest.mark.parametrize("method", CAUSAL)
def test_a_run_records_its_classifiers_and_is_sampled(tiny_presets, hasty_oracle, method):
    run(method, "b")
    recorded = runs.load_results(Path("b"))["classifiers"]
    assert [recorded[group]["n_judged"] for group in ("majority", "minority")] == [500, 500]
    baselines.main(["--sample", "b", "--samples", "4"])
    assert len(list(Path("samples").glob("*.png"))) == 4


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--method causalgan --dataset cmnist", "binary attributes only.*10 and 10 values"),
        ("--method chvae --model gan", "chvae has no --model gan"),
    ],
)
def test_a_method_is_refused_where_it_does_not_apply(flags, cause):
    with pytest.raises(InputError, match=cause):
        baselines.main([*FLAGS, *flags.split()])
    assert not Path("runs").exists()
