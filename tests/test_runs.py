"""What holds for every model script and its baselines: run folders, resuming and bad input."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

import baselines
import metrics
from data import InputError

DEMO = ["--preset", "demo", "--corr", "0.95", "--device", "cpu"]


@pytest.fixture(autouse=True)
def known_worst_pair(monkeypatch, judge):
    """These runs share one oracle, and finding its worst pair again is a quarter of each."""
    monkeypatch.setattr(metrics.Judge, "worst_pair", lambda self: judge.worst)


def run(family, out, *flags, method="proregen"):
    if method == "proregen":
        family.main([*DEMO, "--out", out, *flags])
    else:
        model = family.Settings.model
        baselines.main([*DEMO, "--method", method, "--model", model, "--out", out, *flags])
    return torch.load(f"{out}/checkpoint.pt", weights_only=True)


def changed(a, b):
    return {name for name, w in a["weights"].items() if not torch.equal(w, b["weights"][name])}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != "lock"}


def interrupt(family, monkeypatch, out, step, **kwargs):
    """Stop a run as it is about to take this step."""
    steps, train_step = iter(range(100)), family.Stage.step

    def stop_or_step(*args):
        if next(steps) == step:
            raise KeyboardInterrupt
        return train_step(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(family.Stage, "step", stop_or_step)
        run(family, out, **kwargs)


def test_a_run_fills_its_folder_and_scores_the_same_again(family):
    family.main([*DEMO, "--steps2", "3"])
    folder = Path(f"runs/proregen-{family.Settings.model}-cmnist-0.95-demo-seed0-steps2=3")
    files = contents(folder)
    assert set(files) == {"checkpoint.pt", "log.jsonl", "grid.png", "samples.npz", "results.json"}
    log = [json.loads(line) for line in files["log.jsonl"].splitlines()]
    assert [(r["stage"], r["step"]) for r in log] == [("I", 2), ("I", 4), ("II", 6), ("II", 7)]
    with np.load(folder / "samples.npz") as samples:
        assert samples["images"].shape == (100, 28, 28, 3) and samples["images"].dtype == np.uint8
        assert len(set(zip(samples["x1"], samples["x2"], strict=True))) == 100

    family.main([*DEMO, "--steps2", "3"])
    assert contents(folder) == files  # a finished run is left alone
    metrics.main([str(folder), "--device", "cpu"])
    again = json.loads((folder / "results-oracle.json").read_text())
    assert again["minority"] == json.loads(files["results.json"])["minority"]


def test_stage_two_moves_every_residual_weight_and_nothing_of_stage_one(family):
    before, after = run(family, "a", "--steps2", "0"), run(family, "b")
    assert changed(before, after) == {name for name in after["weights"] if name.startswith("res.")}
    with np.load("a/samples.npz") as a, np.load("b/samples.npz") as b:
        same = (a["images"] == b["images"]).all((1, 2, 3))
        assert np.array_equal(same, a["x1"] == a["x2"])  # where γ = 0, stage I stands alone


@pytest.mark.parametrize("method", ["proregen", "reweight"])
def test_a_resumed_run_equals_an_unbroken_one(family, monkeypatch, method):
    """It is stopped before any step, within stage I, on the boundary and within stage II."""
    unbroken = run(family, "a", method=method)
    for steps, saved in (0, 0), (3, 2), (2, 4), (3, 6):
        interrupt(family, monkeypatch, "b", steps, method=method)
        assert family.load_checkpoint(Path("b"))["step"] == saved
    assert not changed(unbroken, run(family, "b", method=method))
    assert np.array_equal(np.load("a/samples.npz")["images"], np.load("b/samples.npz")["images"])


def test_a_failed_save_leaves_the_last_checkpoint(family, monkeypatch):
    interrupt(family, monkeypatch, "a", 3)

    def disk_full(state, path):
        path.write_bytes(b"half a file")
        raise OSError("disk full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(torch, "save", disk_full)
        run(family, "a")
    assert family.load_checkpoint(Path("a"))["step"] == 2
    assert run(family, "a")["step"] == 8


def test_a_borrowed_stage_one_gives_the_same_run(family, monkeypatch):
    run(family, "source", "--steps1", "3", "--steps2", "1")
    whole, borrowed = run(family, "a", "--steps1", "3"), run(family, "b", "--stage1", "source")
    assert not changed(whole, borrowed)

    interrupt(family, monkeypatch, "unfinished", 3)
    for flags, cause in [
        (["--stage1", "nowhere"], "nowhere holds no checkpoint"),
        (["--stage1", "unfinished"], "not finished stage I"),
        (["--stage1", "source", "--corr", "0.9"], "corr is 0.95 there and 0.9 here"),
        (["--stage1", "source", "--steps1", "9"], "steps1 is 3 there and 9 here"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(family, "c", *flags)
    assert not Path("c").exists()


def test_a_folder_in_use_is_refused_and_left_alone(family):
    run(family, "a")
    files = contents("a")
    with pytest.raises(InputError, match="seed is 0 there and 1 here"):
        run(family, "a", "--seed", "1")
    with pytest.raises(InputError, match="method is proregen there and naive here"):
        run(family, "a", method="naive")
    with FileLock("a/lock"), pytest.raises(InputError, match="another process"):
        run(family, "a")
    assert contents("a") == files


def test_a_checkpoint_from_before_a_setting_existed_holds_its_default(family, monkeypatch):
    interrupt(family, monkeypatch, "a", 3)
    state = family.load_checkpoint(Path("a"))
    del state["settings"]["swap"]
    family.save_checkpoint(Path("a"), state)
    with pytest.raises(InputError, match="swap is False there and True here"):
        run(family, "a", "--swap")
    assert run(family, "a")["step"] == 8


def test_a_damaged_or_newer_checkpoint_is_refused_and_left_alone(family, monkeypatch):
    interrupt(family, monkeypatch, "a", 3)
    path = Path("a/checkpoint.pt")
    good, middle = path.read_bytes(), path.stat().st_size // 2
    for damaged in b"", good[:middle], good[:middle] + b"\xff" * 500 + good[middle + 500 :]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            run(family, "a")
        assert path.read_bytes() == damaged
    torch.save({"format": family.FORMAT + 1}, path)
    with pytest.raises(InputError, match="Update ProReGen"):
        run(family, "a")


def test_a_non_finite_loss_stops_the_run_and_keeps_its_checkpoint(family, monkeypatch):
    interrupt(family, monkeypatch, "a", 3)
    before = family.load_checkpoint(Path("a"))
    monkeypatch.setattr(family.data, "to_float", lambda images: images * torch.nan)
    with pytest.raises(InputError, match="non-finite after step 2"):
        run(family, "a")
    assert not changed(before, family.load_checkpoint(Path("a")))
    assert not Path("a/results.json").exists()


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--corr 99", "0.99 or 99%"),
        ("--corr 1.0", "no minority"),
        ("--dataset imagenet", "cmnist"),
        ("--steps1 -5", "whole number from 0"),
        ("--samples 0", "whole number from 1"),
        ("--samples 1000001", "to 1000000"),
        ("--device cuda:99", "finds no cuda:99"),
    ],
)
def test_a_wrong_flag_names_its_cause(family, capsys, flags, cause):
    with pytest.raises(SystemExit) as stopped:
        family.main(flags.split())
    assert stopped.value.code != 0 and cause in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()


def test_missing_inception_weights_stop_a_run_before_it_trains(family):
    with pytest.raises(InputError, match="Inception weights"):
        run(family, "a", "--features", "inception")
    assert not contents("a")


@pytest.mark.parametrize("method", ["proregen", "naive"])
def test_sampling_from_a_finished_run(family, method):
    run(family, "run", method=method)
    right, wrong = (family, baselines) if method == "proregen" else (baselines, family)

    def sample(out, *flags, script=right):
        script.main(["--sample", "run", "--samples", "3", "--x1", "7", "--out", out, *flags])
        return contents(out)

    files = sample("a", "--x2", "3")
    rows = [json.loads(line) for line in files["metadata.jsonl"].splitlines()]
    assert rows == [{"file_name": f"00000{i}.png", "digit": "7", "colour": "3"} for i in range(3)]
    assert sample("b", "--x2", "3") == files != sample("c", "--x2", "3", "--seed", "1")
    with pytest.raises(InputError, match="--x2 10 is out of range"):
        sample("d", "--x2", "10")
    with pytest.raises(InputError, match=f"Sample it with {right.__name__}.py"):
        sample("d", script=wrong)
    with pytest.raises(InputError, match="not empty"):
        sample("a")
    assert contents("a") == files


def test_an_unfinished_run_is_not_sampled(family, monkeypatch):
    interrupt(family, monkeypatch, "run", 5)
    with pytest.raises(InputError, match="not finished"):
        family.main(["--sample", "run"])


@pytest.mark.parametrize("method", ["naive", "reweight"])
def test_a_baseline_has_proregens_backbone_and_the_steps_of_both_stages(family, method):
    ours, theirs = run(family, "a"), run(family, "b", method=method)
    assert theirs["step"] == ours["step"] == 8
    assert set(theirs["weights"]) == {name for name in ours["weights"] if name.startswith("mjr.")}
    for name, w in theirs["weights"].items():  # a layer that reads the labels has x2's ten as well
        assert sum(w.shape) - sum(ours["weights"][name].shape) in (0, 10)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # raised inside torch.compile
def test_compile_changes_no_weight_and_no_name(family, monkeypatch):
    graphs, compile = [], torch.compile

    def note(graph, inputs):  # in place of the real compiler, which takes minutes
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda net, mode: compile(net, backend=note))
    torch.compiler.reset()
    eager, compiled = run(family, "a"), run(family, "b", "--compile")
    assert graphs and not changed(eager, compiled)
