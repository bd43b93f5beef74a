"""The benchmark compares like with like. Its times are not tested."""

from itertools import count

import metrics
from tools import bench, rehearsal

import pytest
import torch


def printed(capsys, *parts):
    bench.main(["--preset", "demo", "--steps", "1", "--device", "cpu", "--only", *parts])
    return capsys.readouterr().out


def test_an_epoch_is_counted_over_each_stages_own_images(tiny_presets, monkeypatch, capsys):
    monkeypatch.setattr(bench, "BATCH", 2)
    monkeypatch.setattr(bench, "ROUNDS", 1)
    clock = count()
    monkeypatch.setattr(rehearsal, "now", lambda device: next(clock))
    rows = {row[:18].strip(): row[18:].split() for row in printed(capsys, "stages").splitlines()}
    assert rows["gan  published II"] == ["51,270", "1.0000", "36.0", "0.018"]  # 72 of 4,000 images
    assert rows["ddpm naive"][1:] == ["1.0000", "2000.0", "1.000"]


def test_what_cannot_be_measured_says_so(tiny_presets, capsys):
    text = printed(capsys, "steps", "inception")
    assert text.count("not measured") == 2


def test_the_other_frechet_distance_is_the_same_number():
    real, fake = torch.rand(2, 50, 8)
    assert bench.with_sqrtm(real, fake) == pytest.approx(metrics.frechet_distance(real, fake))
