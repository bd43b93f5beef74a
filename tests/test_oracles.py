"""The bundled oracles: which sets they judge, which train their own, and what a row says."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import data
import metrics
from metrics import oracle_steps
from support import oracles, sources
from tools import oracles as tool

import pytest
import torch
from helpers import load_set

CPU = torch.device("cpu")


@pytest.fixture
def untrained(monkeypatch):
    """The real number of steps, of which none may be taken."""

    def refuse(*args):
        raise LookupError("it would train")

    monkeypatch.setattr(metrics, "oracle_steps", oracle_steps)
    monkeypatch.setattr(metrics, "trained_oracle", refuse)


def with_size(dataset, n):
    """As if its oracle had n images, since the tests have neither MNIST nor CIFAR-10."""
    return replace(dataset, oracle_train=dataset.oracle_train[torch.zeros(n, dtype=torch.long)])


@pytest.fixture
def full_size(digits, zigzags):
    return {"cmnist": with_size(digits, 54_200), "mnistcorr": with_size(zigzags, 58_984)}


@pytest.mark.parametrize("name", ["cmnist", "mnistcorr"])
def test_digits_have_one_judge_in_both_directions(untrained, full_size, name):
    datasets = full_size[name], data.swapped(full_size[name])
    judges = [metrics.Judge(dataset, Path(), CPU) for dataset in datasets]
    plain, swapped = (judge.correctness(judge.dataset.held_out) for judge in judges)
    assert plain["correctness"] > 0.98 and plain["x1_correctness"] == swapped["x2_correctness"]
    (said,) = {judge.score(judge.dataset.held_out[:0])["oracle"] for judge in judges}
    assert re.fullmatch("bundled [0-9a-f]{8}", said)


def test_ccifars_oracle_is_of_todays_code_and_is_not_trusted_with_other_photos(
    untrained, monkeypatch
):
    part = torch.randint(256, (50, 3, 32, 32), dtype=torch.uint8), torch.arange(50) % 5
    monkeypatch.setattr(sources, "cifar", lambda folder: (part, part, ""))
    noise = with_size(load_set("ccifar", 0.8), 50_000)
    with pytest.raises(LookupError):
        metrics.load_oracle(noise, Path(), CPU)
    monkeypatch.setattr(oracles, "SLACK", 1)
    assert metrics.load_oracle(noise, Path(), CPU).is_bundled, "run tools.oracles"


def test_the_demo_another_palette_and_another_design_train_their_own(
    untrained, full_size, digits, monkeypatch
):
    monkeypatch.setattr(data, "PALETTE", ((0.4, 0.4, 0.4), *data.PALETTE[1:]))
    repainted = with_size(load_set("cmnist", 0.95, preset="demo"), 54_200)
    for dataset, second in (digits, False), (repainted, False), (full_size["cmnist"], True):
        with pytest.raises(LookupError):
            metrics.load_oracle(dataset, Path(), CPU, second)


def test_a_trained_oracle_says_how_long_it_takes_and_a_row_names_it(
    digits, judge, monkeypatch, capsys
):
    clock = iter([0.0, 10.0])  # so a step takes half a second, and 600 are left
    monkeypatch.setattr(oracles, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert list(oracles.announced(625)) == list(range(1, 626))
    assert "That will take about 5 minutes" in capsys.readouterr().out
    assert re.fullmatch("trained [0-9a-f]{8}", judge.score(digits.held_out[:0])["oracle"])


def test_the_command_bundles_the_oracle_that_a_run_would_train(
    digits, judge, data_dir, monkeypatch
):
    monkeypatch.setattr(oracles, "FOLDER", Path("oracles"))
    monkeypatch.setattr(data, "load", lambda choice, folder: digits)
    tool.main(["cmnist", "--device", "cpu"])
    bundled = metrics.load_oracle(digits, data_dir, CPU)
    assert bundled.is_bundled and bundled.x1.weight.equal(judge.oracle.x1.weight.half().float())
