import math

import pytest
import torch

import baselines
import gan
import metrics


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


def test_a_short_training_beats_naive_on_the_minority(tmp_path, monkeypatch):
    # The small preset's batches and rates: the demo's need more steps than a test can take.
    monkeypatch.setitem(gan.PRESETS, "demo", gan.Settings(width_g=16, width_d=16))
    flags = "--preset demo --corr 0.95 --device cpu --steps1 500 --steps2 200 --samples 500"
    gan.main([*flags.split(), "--out", "proregen"])
    baselines.main([*flags.split(), "--method", "naive", "--out", "naive"])
    ours, naive = (metrics.load_results(tmp_path / run) for run in ("proregen", "naive"))
    assert naive["majority"]["correctness"] > 0.5  # so it is a fair opponent
    assert ours["minority"]["correctness"] > naive["minority"]["correctness"] + 0.15
