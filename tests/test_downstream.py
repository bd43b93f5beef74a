import json
from pathlib import Path

import data
from beyond import verdict
from support import runs
from tools import downstream

import pytest
import torch


def test_perfect_samples_help_the_classifier(digits, monkeypatch):
    monkeypatch.setattr(verdict, "BATCH", 32)
    monkeypatch.setattr(verdict, "SEEDS", 2)
    Path("run").mkdir()
    settings = {"dataset": "cmnist", "corr": 0.99, "preset": "demo", "seed": 0}
    runs.save_results(Path("run/results.json"), {"settings": settings})
    data.save_npz(Path("run/samples.npz"), digits.oracle_train)
    downstream.main(["run", "--steps", "100", "--device", "cpu"])
    scores = json.loads(Path("run/downstream.json").read_text())["accuracy"]
    assert scores["with samples"]["rare"] > scores["re-weighted"]["rare"] + 0.05
    assert scores["re-weighted"]["rare"] > scores["biased"]["rare"] + 0.05


def held_out(n):
    pair = torch.arange(n) % 4
    return verdict.Examples(torch.zeros(n, 1, 8, 8), pair // 2, pair, (pair == 1) | (pair == 2))


def right(n, usual, rare):
    """Five seeds' answers. They mostly agree on which images are hard."""
    hardness = (
        torch.rand(n, generator=torch.Generator().manual_seed(1)) + 0.1 * torch.rand(5, n)
    ) % 1
    return (hardness < torch.where(held_out(n).is_rare, rare, usual)).float()


@pytest.mark.parametrize(
    "n, rival, ours, said",
    [
        (400, (0.95, 0.6), (0.95, 0.75), "helps: +0.1"),
        (400, (0.95, 0.6), (0.95, 0.6), "does not help: "),
        (400, (0.95, 0.6), (0.95, 0.4), "does not help: -0.2"),
        (24, (0.95, 0.6), (0.95, 0.7), "cannot tell, with too few held-out images"),
        (2000, (0.95, 0.05), (0.5, 0.5), "no better than chance"),  # labels that no picture shows
        (2000, (0.95, 0.05), (0.3, 0.7), "no better than chance"),
    ],
)
def test_the_verdict_is_against_the_best_rival_on_the_rare_pairs(n, rival, ours, said):
    ways = {"biased": right(n, 1, 0), "jitter": right(n, *rival), verdict.OURS: right(n, *ours)}
    text = verdict.verdict(ways, held_out(n), torch.arange(n))
    assert (
        said in text and "colour jitter" in text and text.startswith("helps") == ("helps" in said)
    )


def test_the_margin_is_the_usual_one_and_a_patient_counts_once():
    values = (torch.rand(400) < 0.5).float().expand(5, -1)
    _, margin, limit = verdict.estimate(values, torch.ones(400), torch.arange(400))
    assert margin == pytest.approx(1.96 * 0.5 / 20, rel=0.03) and "images" in limit
    sixfold = verdict.estimate(values.repeat(1, 6), torch.ones(2400), torch.arange(400).repeat(6))
    assert sixfold[1] == pytest.approx(margin)


def test_accuracy_is_the_mean_and_the_worst_of_the_pairs():
    held = held_out(40)
    scores = verdict.accuracy((held.pair != 2).float().expand(5, -1), held, torch.arange(40))
    assert [scores[key] for key in ("mean", "rare", "worst")] == pytest.approx([0.75, 0.5, 0])


def test_jitter_turns_the_hue_a_little_and_leaves_grey_grey():
    y = verdict.jittered(
        torch.tensor([[0.0, 0, 0], [0, -0.6, -0.6]]).repeat(500, 1)[:, :, None, None]
    ).flatten(1)
    assert y[::2].std(1).max() < 1e-6 and y[::2].std() > 0.1
    assert (y[1::2].argmax(1) == 0).all() and (y[1::2, 1] - y[1::2, 2]).std() > 0.1


@pytest.mark.parametrize(
    "way, expected", [("biased", 0.6), ("re-weighted", 1 / 3), ("group DRO", 0.48)]
)
def test_each_way_weighs_the_pairs_as_it_should(way, expected):
    """Every image is the same, so the classifier can only learn how often it meets label 1."""
    pair = torch.tensor([0, 1, 2, 2, 2])
    train = verdict.Examples(torch.zeros(5, 1, 8, 8), pair // 2, pair, pair > 0)
    verdict.fit(net := verdict.classifier(train.images, 2), train, way, 300, dro=0.0)
    assert net(train.images - 1).softmax(1)[0, 1].item() == pytest.approx(expected, abs=0.05)
