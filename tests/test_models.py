"""What holds for the method in every family: γ, shapes, devices and the baselines' batches."""

from dataclasses import replace

import pytest
import torch

import baselines
import data
import metrics
from data import Labels, Layout, Split
from tools.benchmarks.rehearsal import Rehearsal, rehearse


class Watching(Rehearsal):
    """It notes each stage's batches, and takes no step."""

    def steps(self, stage, n, *optimisers):
        self.seen = vars(self).setdefault("batches", {}).setdefault(stage, [])
        return super().steps(stage, n, *optimisers)

    def compiled(self, step):
        return lambda model, batch, *rest: self.seen.append(batch) or {}


def settings(family, dataset="cmnist", **changes):
    return replace(family.preset("demo", dataset), **changes)


def test_gamma_is_zero_exactly_on_the_majority(family, digits):
    layout, train = digits.layout, digits.train
    is_majority = layout.is_majority(train)
    m = family.fit_m(train[is_majority], layout)
    assert torch.equal((family.residual(m, train) == 0).all(1), is_majority)
    seven_in_colour_3 = Labels(torch.tensor([7]), torch.tensor([3]), torch.empty(1, 0))
    assert family.residual(m, seven_in_colour_3).tolist() == [[0, 0, 0, 1, 0, 0, 0, -1, 0, 0]]


def test_stage_one_draws_the_majority_and_stage_two_the_minority(family, digits):
    rehearse(digits.layout, digits.train, settings(family), run := Watching("cpu", 50))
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
    rehearse(digits.layout, digits.train, s, run := Watching("cpu", 100))
    counts = sum(map(digits.layout.counts, run.batches["I"]))
    assert counts.trace() / counts.sum() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(
    "model, changes",
    [
        *((model, {}) for model in baselines.FAMILIES),
        *((model, {"method": "reweight"}) for model in baselines.FAMILIES),
        ("gan", {"variant": "plus"}),
        ("ddpm", {"variant": "plus"}),
        ("gan", {"single_stage": True, "m_error": 0.5}),
        ("gan", {"method": "causalgan"}),
        ("vae", {"method": "chvae"}),
    ],
)
def test_a_step_stays_on_its_device_and_reads_nothing_back(tiny_presets, zigzags, model, changes):
    """Meta tensors hold no values, so reading one fails, and so does mixing in a CPU tensor."""
    s, run = settings(baselines.FAMILIES[model], **changes), Rehearsal("meta", 1)
    net = rehearse(zigzags.layout, zigzags.train, s, run)
    assert run.losses and all(loss.is_meta for losses in run.losses for loss in losses.values())
    assert net.eval().sample(zigzags.held_out[:2].to("meta")).is_meta


SHAPES = {"mnistcorr": (1, 28, 4), "ccifar": (3, 32, 0), "celeba": (3, 64, 0), "own": (3, 32, 0)}


@pytest.mark.parametrize("method", ["proregen", "naive"])
@pytest.mark.parametrize("dataset", SHAPES)
def test_the_networks_follow_the_dataset(family, dataset, method):
    channels, size, n_extra = SHAPES[dataset]
    layout = Layout(("a", "b"), ("p", "q", "r"), ("s", "t"), (0, 0, 1), channels, size, n_extra)
    images = torch.randint(256, (6, channels, size, size), dtype=torch.uint8)
    train = Split(**vars(data.asking_for(layout, torch.arange(6))), images=images)
    model = rehearse(
        layout, train, settings(family, dataset, method=method), run := Rehearsal("cpu", 1)
    )
    assert all(loss.isfinite() for losses in run.losses for loss in losses.values())
    y = model.eval().sample(train)
    assert y.shape == images.shape and y.abs().max() <= 1


@pytest.mark.parametrize("method", ["proregen", "naive"])
def test_a_zigzags_end_points_reach_the_sample(family, zigzags, method):
    s = settings(family, "mnistcorr", method=method)
    model = rehearse(zigzags.layout, zigzags.train, s, Rehearsal("cpu", 1)).eval()
    asked = data.request(zigzags.layout, "even", "zigzag", 2)
    first, again, second = (
        metrics.generate(model.sample, asked[i : i + 1], 0, "cpu").images for i in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, second)


@pytest.mark.parametrize(
    "script, dataset, n, part, expected, rel",
    [
        ("vae", "mnistcorr", 2, "res", 300_200, 1e-3),
        ("gan", "mnistcorr", 2, "res", 133_600, 1e-3),
        ("gan", "ccifar", 5, "res", 157_200, 1e-3),
        ("ddpm", "ccifar", 5, "mjr", 9.9e6, 0.1),
        ("ddpm", "celeba", 2, "mjr", 23e6, 0.1),
    ],
)
def test_the_paper_presets_have_table_11s_sizes(script, dataset, n, part, expected, rel):
    family, names = baselines.FAMILIES[script], tuple("abcde"[:n])
    layout = Layout(("a", "b"), names, names, tuple(range(n)), *SHAPES[dataset])
    with torch.device("meta"):
        s = family.preset("paper", dataset)
        s = replace(s, columns=0) if script == "gan" else s  # which are ours
        net = getattr(family.ProReGen(layout, s), part)
    size = sum(w.numel() for name, w in net.named_parameters() if "G_ema" not in name)
    assert size == pytest.approx(expected, rel=rel)


@pytest.mark.parametrize("name", ["demo", "small", "paper"])
@pytest.mark.parametrize("script", [baselines.gan, baselines.vae])
def test_the_digit_sets_are_additive_as_in_the_paper(script, name):
    additive = [dataset for dataset in data.DATASETS if script.preset(name, dataset).additive]
    assert additive == ["cmnist", "mnistcorr"]
