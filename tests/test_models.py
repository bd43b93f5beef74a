"""What holds for the method in every family: γ, shapes, devices and the baselines' batches."""

from dataclasses import replace

import baselines
import metrics
from data import Labels, Layout, Split
from support import asking
from tools import scripts
from tools.rehearsal import Rehearsal

import pytest
import torch


class Watching(Rehearsal):
    """It notes each stage's batches, and takes no step."""

    def steps(self, stage, n, *optimisers):
        self.seen = vars(self).setdefault("batches", {}).setdefault(stage, [])
        return super().steps(stage, n, *optimisers)

    def compiled(self, step):
        return lambda batch, *rest: self.seen.append(batch) or {}


def settings(family, method="proregen", dataset="cmnist", **changes):
    script = scripts.of_settings({"method": method, "model": family.Settings.model})
    return replace(script.preset("demo", dataset), **changes)


def test_gamma_is_zero_exactly_on_the_majority(family, digits):
    layout, train = digits.layout, digits.train
    is_majority = layout.is_majority(train)
    m = family.fit_m(train[is_majority], layout)
    assert torch.equal((family.residual(m, train) == 0).all(1), is_majority)
    seven_in_colour_3 = Labels(torch.tensor([7]), torch.tensor([3]), torch.empty(1, 0))
    assert family.residual(m, seven_in_colour_3).tolist() == [[0, 0, 0, 1, 0, 0, 0, -1, 0, 0]]


def test_stage_one_draws_the_majority_and_stage_two_the_minority(family, digits):
    (run := Watching("cpu", 50)).rehearse(digits.layout, digits.train, settings(family))
    assert all(digits.layout.is_majority(batch).all() for batch in run.batches["I"])
    assert not any(digits.layout.is_majority(batch).any() for batch in run.batches["II"])
    assert len(run.batches["I"]) == len(run.batches["II"]) == 50


@pytest.mark.parametrize(
    "method, evenness, share",
    [
        ("naive", 1, 0.955),
        ("reweight", 1, 0.1),
        ("reweight", 0.5, 1 / (1 + (9 * 0.045 / 0.955) ** 0.5)),
    ],
)
def test_the_majoritys_share_of_a_baselines_batches(digits, method, evenness, share):
    s = settings(baselines.vae, method=method, evenness=evenness)
    (run := Watching("cpu", 200)).rehearse(digits.layout, digits.train, s)
    counts = sum(map(digits.layout.counts, run.batches["I"]))
    assert counts.trace() / counts.sum() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("method", ["proregen", "reweight"])
def test_a_step_stays_on_its_device_and_reads_nothing_back(family, zigzags, method):
    """Meta tensors hold no values, so reading one fails, and so does mixing in a CPU tensor."""
    s, run = settings(family, method, "mnistcorr"), Rehearsal("meta", 1)
    net = run.rehearse(zigzags.layout, zigzags.train, s)
    assert run.losses and all(loss.is_meta for losses in run.losses for loss in losses.values())
    assert net.eval().sample(zigzags.held_out[:2].to("meta")).is_meta


@pytest.mark.parametrize(
    "method, dataset, size", [("published", "ccifar", 32), ("proregen", "own", 128)]
)
def test_the_networks_follow_the_dataset(family, dataset, size, method):
    layout = Layout(("a", "b"), ("p", "q", "r"), ("s", "t"), (0, 0, 1), 3, size)
    images = torch.randint(256, (6, 3, size, size), dtype=torch.uint8)
    train, run = Split(**vars(layout.every_pair(1)), images=images), Rehearsal("cpu", 1)
    model = run.rehearse(layout, train, settings(family, method, dataset, batch1=2, batch2=2))
    assert all(loss.isfinite() for losses in run.losses for loss in losses.values())
    y = model.eval().sample(train[:2])
    assert y.shape == images[:2].shape and y.abs().max() <= 1


@pytest.mark.parametrize("method", ["proregen", "plus", "published", "naive"])
def test_a_zigzags_end_points_reach_the_sample(family, zigzags, method):
    s = settings(family, method, "mnistcorr", lr_res=0.3 if family is baselines.ddpm else 0.02)
    model = Rehearsal("cpu", 3).rehearse(zigzags.layout, zigzags.train, s).eval()
    asked = asking.request(zigzags.layout, "even", "zigzag", 2)
    first, again, second = (
        metrics.generate(model.sample, asked[i : i + 1], 0, "cpu").images for i in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, second)
