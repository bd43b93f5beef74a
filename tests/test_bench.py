"""The benchmark compares like with like. Its times are not tested."""

from itertools import count

import pytest
import torch

import ddpm
import gan
import metrics
from tools import bench
from tools.benchmarks import quality, scoring, training


def printed(capsys, *parts):
    flags = "--preset demo --steps 1 --per-pair 1 --device cpu --only"
    bench.main([*flags.split(), *parts])
    return capsys.readouterr().out


def test_an_epoch_is_counted_over_each_stages_own_images(monkeypatch, capsys):
    monkeypatch.setattr(training, "BATCH", 2)
    monkeypatch.setattr(training, "ROUNDS", 1)
    clock = count()
    monkeypatch.setattr(training.Rehearsal, "now", lambda self: next(clock))
    rows = {row[:14].strip(): row[14:].split() for row in printed(capsys, "stages").splitlines()}
    assert rows["gan  stage II"] == ["51,270", "1.0000", "36.0", "0.018"]  # 72 of 4,000 images
    assert rows["ddpm naive"][1:] == ["1.0000", "2000.0", "1.000"]


def test_what_cannot_be_measured_says_so(tiny_presets, capsys):
    text = printed(capsys, "steps", "plus", "ddim", "inception")
    assert text.count("step on cpu: a plain loop") == 3 and text.count("not measured") == 4


def test_the_quality_parts_start_from_the_grids_runs(tiny_presets, quick_runs, monkeypatch, capsys):
    for script, variant in (gan, "paper"), (ddpm, "plus"):
        script.main(f"--preset demo --corr 0.995 --device cpu --variant {variant}".split())
    monkeypatch.setattr(ddpm, "T", 3)
    monkeypatch.setattr(quality, "EVERY", 4)
    text = printed(capsys, "plus", "ddim")
    assert "plus does not reach it" in text and "correctness of 90 minority samples" in text
    monkeypatch.setattr(quality, "TARGET", 0)
    assert "with stage I counted in" in printed(capsys, "plus")


def test_the_other_frechet_distance_is_the_same_number():
    real, fake = torch.rand(2, 50, 8)
    assert scoring.with_sqrtm(real, fake) == pytest.approx(metrics.frechet_distance(real, fake))
