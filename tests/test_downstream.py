import json
from pathlib import Path

import pytest
import torch

import data
import metrics
from tools import downstream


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
    run = Path("run")
    run.mkdir()
    settings = {"dataset": "cmnist", "corr": 0.99, "preset": "demo", "seed": 0}
    metrics.save_results(run / "results.json", {"settings": settings})
    data.save_npz(run / "samples.npz", digits.oracle_train)
    downstream.main(["run", "--steps", "100", "--device", "cpu"])
    scores = json.loads((run / "downstream.json").read_text())["accuracy"]
    assert scores["with samples"]["mean"] > scores["re-weighted"]["mean"] + 0.05
    assert scores["re-weighted"]["mean"] > scores["biased"]["mean"] + 0.05
