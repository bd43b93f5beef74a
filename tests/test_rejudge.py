"""A finished run, scored again by a second oracle or at other counts."""

import json
from dataclasses import replace
from pathlib import Path

import data
import gan
import metrics
from support import files
from tools import rejudge

import pytest
from helpers import contents, run


def test_the_second_oracle_is_another_network_and_tells_right_from_wrong(
    tiny_presets, digits, monkeypatch, data_dir
):
    run(gan, "run")
    real, is_majority = digits.held_out, digits.layout.is_majority(digits.held_out)
    wrong = real.images.where(is_majority[:, None, None, None], real.images.flip(1))  # red is blue
    files.save_samples(Path("run/samples.npz"), replace(real, images=wrong))
    before = contents("run")
    monkeypatch.setattr(metrics, "oracle_steps", lambda dataset: 300)
    rejudge.main(["run"])
    scores = json.loads(Path("run", rejudge.FILE).read_text())
    assert scores["majority"]["correctness"] == scores["majority"]["real"]["correctness"] > 0.6
    assert scores["minority"]["x2_correctness"] < 0.5 < scores["minority"]["real"]["x2_correctness"]
    assert list(data_dir.glob("cache/second-oracle*.pt"))
    assert contents("run").items() > before.items()


@pytest.mark.parametrize("flags, compared", [([], 1800), (["--equal-counts"], 180)])
def test_equal_counts_spare_the_paper_preset_most_of_its_samples(
    digits, monkeypatch, flags, compared
):
    monkeypatch.setattr(data, "load", lambda *args: digits)
    monkeypatch.setattr(metrics, "MAX_COMPARED", 180)
    files.save_samples(Path("twice.npz"), digits.held_out.join(digits.held_out))
    metrics.main(["twice.npz", "--preset", "paper", "--features", "oracle", "--out", "s", *flags])
    assert json.loads(Path("s").read_text())["minority"]["n_generated"] == compared
