"""What holds for the method in every family: γ, shapes, devices and the baselines' batches."""

from dataclasses import replace

import pytest
import torch

import baselines
from data import Labels, Layout, Split


def build(family, method, layout):
    make = {"proregen": family.ProReGen, **baselines.METHODS}[method]
    return make(layout, replace(family.PRESETS["demo"], method=method))


def test_gamma_is_zero_exactly_on_the_majority(family, digits):
    layout, train = digits.layout, digits.train
    is_majority = layout.is_majority(train)
    m = family.fit_m(train[is_majority], layout)
    assert torch.equal((family.residual(m, train) == 0).all(1), is_majority)
    seven_in_colour_3 = Labels(torch.tensor([7]), torch.tensor([3]), torch.empty(1, 0))
    assert family.residual(m, seven_in_colour_3).tolist() == [[0, 0, 0, 1, 0, 0, 0, -1, 0, 0]]


def test_stage_one_draws_the_majority_and_stage_two_the_minority(family, digits):
    first, second = build(family, "proregen", digits.layout).stages(digits.train)
    for _ in range(50):
        assert digits.layout.is_majority(first.draw()).all()
        assert not digits.layout.is_majority(second.draw()).any()


@pytest.mark.parametrize("method, share", [("naive", 0.955), ("reweight", 0.1)])
def test_the_majoritys_share_of_a_baselines_batches(family, digits, method, share):
    (stage,) = build(family, method, digits.layout).stages(digits.train)
    counts = sum(digits.layout.counts(stage.draw()) for _ in range(1000))
    assert counts.trace() / counts.sum() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("method", ["proregen", *baselines.METHODS])
def test_a_step_stays_on_its_device_and_reads_nothing_back(family, digits, method):
    """Meta tensors hold no values, so reading one fails, and so does mixing in a CPU tensor."""
    model = build(family, method, digits.layout).to("meta")
    for stage in model.stages(digits.train):
        losses = family.train_step(stage, family.begin(stage), 0, model.s)
        assert stage.draw().images.is_meta and all(loss.is_meta for loss in losses.values())
    assert model.eval().sample(digits.held_out[:2].to("meta")).is_meta


@pytest.mark.parametrize("channels, size", [(1, 28), (3, 32), (3, 64)])
def test_the_networks_follow_the_layout(family, channels, size):
    layout = Layout(("a", "b"), ("p", "q", "r"), ("s", "t"), (0, 0, 1), channels, size)
    images = torch.randint(256, (6, channels, size, size), dtype=torch.uint8)
    train = Split(torch.arange(6) % 3, torch.arange(6) % 2, torch.empty(6, 0), images)
    model = build(family, "proregen", layout)
    for stage in model.stages(train):
        losses = family.train_step(stage, family.begin(stage), 0, model.s)
        assert all(loss.isfinite() for loss in losses.values())
    y = model.eval().sample(train)
    assert y.shape == images.shape and y.abs().max() <= 1
