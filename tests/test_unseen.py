"""--unseen: pairs that training never meets, and that are scored apart."""

import json
from pathlib import Path

import data
import gan
import metrics
from support import runs
from support.errors import InputError

import pytest
import torch
from helpers import load_set


def test_a_seeded_share_of_the_rare_pairs_goes_and_nothing_else(digits):
    dataset = load_set("cmnist", 0.95, preset="demo", unseen=0.3)
    layout, gone = dataset.layout, list(dataset.layout.unseen)
    expected = layout.counts(digits.train).flatten()
    assert len(gone) == 27 and expected[gone].all() and all(pair % 11 for pair in gone)
    expected[gone] = 0
    assert layout.counts(dataset.train).flatten().tolist() == expected.tolist() == list(layout.have)
    assert torch.equal(dataset.oracle_train.images, digits.oracle_train.images)
    assert torch.equal(dataset.held_out.images, digits.held_out.images)
    assert data.without_pairs(digits, 0.3, 0).layout == layout
    assert data.without_pairs(digits, 0.3, 1).layout.unseen != layout.unseen


@pytest.mark.parametrize("share, cause", [(0.001, "takes 0 of the 90"), (1.0, "takes 90 of the")])
def test_a_share_that_takes_none_or_all_is_refused(digits, share, cause):
    with pytest.raises(InputError, match=cause):
        data.without_pairs(digits, share, 0)


def test_unseen_pairs_are_scored_apart(tiny_presets, capsys):
    gan.SCRIPT.main(["--preset", "demo", "--corr", "0.95", "--device", "cpu", "--unseen", "30%"])
    run = Path("runs/proregen-gan-cmnist-0.95-demo-seed0-unseen=0.3")
    results = runs.load_results(run)
    assert [results[g]["n_judged"] for g in ("majority", "minority", "unseen")] == [10, 63, 27]
    assert "\nunseen " in capsys.readouterr().out
    metrics.main([str(run), "--device", "cpu"])
    assert json.loads((run / "results-oracle.json").read_text())["unseen"] == results["unseen"]


def test_pairs_that_happen_to_have_no_image_are_warned_of_and_scored_apart(tiny_presets, capsys):
    gan.SCRIPT.main(["--preset", "demo", "--device", "cpu", "--out", "run"])
    assert "or 49 other pairs" in capsys.readouterr().out
    results = runs.load_results(Path("run"))
    assert [results[g]["n_judged"] for g in ("majority", "minority", "unseen")] == [10, 36, 54]
