import json
import re
from pathlib import Path

import pytest
import torch

import data
import metrics
from scoring import downstream
from tools import downstream as command


def test_the_three_ways_draw_the_majority_as_often_as_they_should(digits):
    sets = downstream.training_sets(digits, digits.oracle_train[:2000])
    shares = [
        float(chance[digits.layout.is_majority(split)].sum() / chance.sum())
        for split, chance in sets.values()
    ]
    assert shares == pytest.approx([0.955, 0.1, 0.1], abs=1e-3)
    assert [len(split) for split, _ in sets.values()] == [4000, 4000, 6000]


def test_accuracy_is_the_mean_and_the_worst_of_the_pairs(digits):
    def always_seven(y):
        return torch.eye(10)[7].expand(len(y), -1)

    scores = downstream.accuracy(always_seven, digits, "cpu")
    assert scores == pytest.approx({"mean": 0.1, "worst": 0})


def test_perfect_samples_help_the_classifier(digits, monkeypatch):
    monkeypatch.setattr(downstream, "BATCH", 32)
    monkeypatch.setattr(downstream, "SEEDS", 2)
    run = Path("run")
    run.mkdir()
    settings = {"dataset": "cmnist", "corr": 0.99, "preset": "demo", "seed": 0}
    metrics.save_results(run / "results.json", {"settings": settings})
    data.save_npz(run / "samples.npz", digits.oracle_train)
    command.main(["run", "--steps", "100", "--device", "cpu"])
    scores = json.loads((run / "downstream.json").read_text())["accuracy"]
    assert scores["with samples"]["mean"] > scores["re-weighted"]["mean"] + 0.05
    assert scores["re-weighted"]["mean"] > scores["biased"]["mean"] + 0.05


@pytest.mark.parametrize(
    "ours, n, verdict",
    [
        (0.85, 300, "helps: \\+0.25 .* colour jitter"),
        (0.62, 300, "does not help measurably"),
        (0.30, 60, "does not help:"),
        (0.70, 60, "too few .* has 60, and 200"),
        (1.00, 12, "too few"),
    ],
)
def test_the_verdict_is_against_the_best_rival_and_within_the_margin_there_is_none(
    ours, n, verdict
):
    worst = {"biased": 0.5, "re-weighted": 0.55, "jitter": 0.6, "with samples": ours}
    scores = {
        way: downstream.pooled([{"mean": 0.9, "worst": w - by} for by in (0.01, 0, -0.01)], n)
        for way, w in worst.items()
    }
    assert re.match(verdict, downstream.verdict(scores, n))


def test_jitter_turns_the_hue_a_little_and_leaves_grey_grey():
    y = downstream.jittered(
        torch.tensor([[0.0, 0, 0], [0, -0.6, -0.6]]).repeat(500, 1)[:, :, None, None]
    ).flatten(1)
    assert y[::2].std(1).max() < 1e-6 and y[::2].std() > 0.1
    assert (y[1::2].argmax(1) == 0).all() and (y[1::2, 1] - y[1::2, 2]).std() > 0.1


def test_group_dro_leans_on_the_pair_that_does_worst():
    """Every image is the same. One pair has x1 = 1 and two have x1 = 0, all equally often."""
    layout = data.Layout(("a", "b"), ("p", "q"), ("s", "t"), (0, 1), 1, 8)
    split = data.Split(
        **vars(data.asking_for(layout, torch.arange(3))), images=torch.zeros(3, 1, 8, 8)
    )
    for dro, expected in (None, 1 / 3), ((layout, 0.0), 0.48):
        net = downstream.classifier(layout)
        downstream.fit(net, split, torch.ones(3), 400, "cpu", dro=dro)
        chance = net(data.to_float(split.images)).softmax(1)[0, 1].item()
        assert chance == pytest.approx(expected, abs=0.05)
