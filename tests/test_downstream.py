import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import gan
from beyond import verdict
from support import files, runs
from support.errors import InputError
from tools import api, downstream, export

import pytest
import torch
from helpers import table, write


def test_perfect_samples_help_the_classifier(digits, monkeypatch):
    monkeypatch.setattr(verdict, "BATCH", 32)
    monkeypatch.setattr(verdict, "SEEDS", 2)
    Path("run").mkdir()
    settings = {"dataset": "cmnist", "corr": 0.99, "preset": "demo", "seed": 0}
    runs.save_results(Path("run/results.json"), {"settings": settings})
    files.save_samples(Path("run/samples.npz"), digits.oracle_train)
    downstream.main(["run", "--steps", "100", "--device", "cpu"])
    record = json.loads(Path("run/downstream.json").read_text())
    assert "pretrained network: not run, since the Inception weights" in verdict.table(record)
    scores = record["accuracy"]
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
        (400, (0.95, 0.6), (0.95, 0.4), "hurts: -0.2"),
        (400, (0.95, 0.6), (0.57, 0.75), "hurts: +0.1"),  # the majority loses more
        (400, (0.95, 0.6), (0.87, 0.66), "does not help: +0.0"),  # an even trade
        (9000, (0.95, 0.6), (0.87, 0.63), "hurts: +0.0"),
        (400, (0.95, 0.6), (0.85, 0.85), "helps: +0.2"),
        (24, (0.95, 0.6), (0.95, 0.7), "cannot tell, with too few held-out images"),
        (2000, (0.85, 0.05), (0.5, 0.5), "no better than chance"),  # labels that no picture shows
        (2000, (0.85, 0.05), (0.3, 0.7), "no better than chance"),
    ],
)
def test_the_verdict_is_against_the_best_rival_on_the_rare_pairs(n, rival, ours, said):
    ways = {"biased": right(n, 1, 0), "jitter": right(n, *rival), verdict.OURS: right(n, *ours)}
    text = "".join(verdict.verdict(ways, held_out(n), torch.arange(n), classes=2))
    assert (
        said in text and "colour jitter" in text and text.startswith("helps") == ("helps" in said)
    )


def test_a_perfect_classifier_is_not_at_chance_where_one_pair_alone_is_held_out():
    held = verdict.Examples(*(column[1::4] for column in held_out(320)))
    ways = {"biased": torch.zeros(5, 80), verdict.OURS: torch.ones(5, 80)}
    assert verdict.verdict(ways, held, torch.arange(80), classes=2)[0] == "helps"


def test_the_probe_has_a_verdict_of_its_own(zigzags, monkeypatch):
    """Here the probe's features are the pixels, and the samples' labels are all wrong."""
    pixels = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(14), torch.nn.Flatten())
    monkeypatch.setattr(verdict, "load_inception", lambda data_dir: pixels)
    monkeypatch.setattr(verdict, "PROBE_SIZE", 28)
    monkeypatch.setattr(verdict, "from_scratch", lambda given, held, *_, **how: held.label >= 0)
    seen, features = [], verdict.inception_features
    monkeypatch.setattr(verdict, "PROBE_IMAGES", 300)
    monkeypatch.setattr(
        verdict,
        "inception_features",
        lambda net, y, *a: seen.append(len(y)) or features(net, y, *a),
    )
    wrong = replace(zigzags.oracle_train, x1=1 - zigzags.oracle_train.x1)
    record = verdict.try_downstream(zigzags, wrong, 0, torch.device("cpu"), Path())
    scores = record["probe"]["accuracy"]
    assert scores["re-weighted"]["rare"] > scores["biased"]["rare"] > 0
    assert record["verdict"].startswith("does not help")
    assert record["probe"]["finding"] == "hurts" and seen[1] == 4 * 300 < len(wrong)


@pytest.mark.parametrize(
    "said, is_refused",
    [
        ({"verdict": "hurts: -0.07 ± 0.02"}, True),
        ({"verdict": "helps", "probe": {"accuracy": {}, "verdict": "hurts: -0.07 ± 0.02"}}, True),
        ({"verdict": "does not help: -0.07 ± 0.02"}, True),  # as format 3 called harm
        ({"verdict": "does not help: -0.01 ± 0.02"}, False),
    ],
)
def test_images_that_hurt_even_no_set_out(tiny_presets, hasty_oracle, said, is_refused):
    write(), table()
    run = api.train("gan", dataset="set", attributes=("shape", "ground"), preset="demo")
    (run.folder / "downstream.json").write_text(json.dumps({"accuracy": {}} | said))
    argv = ["--sample", str(run.folder), "--balance"]
    for balance in run.balanced, lambda: gan.SCRIPT.main(argv):
        with pytest.raises(InputError, match="anyway") if is_refused else nullcontext():
            balance()
    assert Path("samples").exists() != is_refused
    gan.SCRIPT.main([*argv, "--anyway", "--out", "more"])
    assert len(run.balanced(anyway=True)) == 48 and Path("more/metadata.jsonl").exists()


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
    verdict.fit(net := verdict.classifier(1, 8, 2), train, way, 300, dro=0.0)
    assert net(train.images - 1).softmax(1)[0, 1].item() == pytest.approx(expected, abs=0.05)


def test_a_verdict_of_harm_outlives_an_export_a_skipped_probe_and_a_cut(tiny_presets, hasty_oracle):
    write(), table()
    run = api.train("gan", dataset="set", attributes=("shape", "ground"), preset="demo").folder
    fine, hurts = (
        {"accuracy": {}, "finding": w, "verdict": "any words"} for w in ("helps", "hurts")
    )
    verdict.save(run, fine | {"probe": hurts})
    verdict.save(run, fine | {"probe": fine | {"finding": "not run"}})
    export.main([str(run), "--out", "small"])
    for folder in run, "small":
        with pytest.raises(InputError, match="did harm to a linear probe"):
            gan.SCRIPT.main(["--sample", str(folder), "--balance"])
    (path := run / "downstream.json").write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match="downstream.json is damaged"):
        gan.SCRIPT.main(["--sample", str(run), "--balance"])
    assert not Path("samples").exists()
