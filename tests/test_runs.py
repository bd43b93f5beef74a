"""The bookkeeping of a run. It stands once, so one family tries it."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import DEMO, changed, contents, interrupt, run
from PIL import Image

import baselines
import data
import ddpm
import gan
import metrics
import vae
from data import InputError
from records.formats import save_checkpoint


@pytest.fixture
def family(tiny_presets, quick_runs):
    return gan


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


def test_a_borrowed_stage_one_gives_the_same_run(family):
    run(family, "source", "--steps1", "3", "--steps2", "1")
    whole, borrowed = run(family, "a", "--steps1", "3"), run(family, "b", "--stage1", "source")
    assert not changed(whole, borrowed)

    interrupt(family, "unfinished", 3)
    for flags, cause in [
        (["--stage1", "nowhere"], "nowhere holds no checkpoint"),
        (["--stage1", "unfinished"], "not finished stage I"),
        (["--stage1", "source", "--corr", "0.9"], "corr is 0.95 there and 0.9 here"),
        (["--stage1", "source", "--steps1", "9"], "steps1 is 3 there and 9 here"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(family, "c", *flags)
    assert not Path("c").exists()
    run(family, "other", "--steps1", "2")
    with pytest.raises(InputError, match="b has another stage I than other"):
        run(family, "b", "--stage1", "other")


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


def test_a_checkpoint_from_before_a_setting_existed_holds_its_default(family):
    interrupt(family, "a", 3)
    state = metrics.load_checkpoint(Path("a"))
    del state["settings"]["swap"]
    save_checkpoint(Path("a"), state)
    with pytest.raises(InputError, match="swap is False there and True here"):
        run(family, "a", "--swap")
    assert run(family, "a")["step"] == 8


def test_a_damaged_or_newer_checkpoint_is_refused_and_left_alone(family):
    interrupt(family, "a", 3)
    path = Path("a/checkpoint.pt")
    good, middle = path.read_bytes(), path.stat().st_size // 2
    for damaged in b"", good[:middle], good[:middle] + b"\xff" * 500 + good[middle + 500 :]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            run(family, "a")
        assert path.read_bytes() == damaged
    torch.save({"format": metrics.FORMAT + 1}, path)
    with pytest.raises(InputError, match="Update ProReGen"):
        run(family, "a")


def test_a_non_finite_loss_stops_the_run_and_keeps_its_checkpoint(family, monkeypatch):
    interrupt(family, "a", 3)
    before = metrics.load_checkpoint(Path("a"))
    monkeypatch.setattr(data, "to_float", lambda images: images * torch.nan)
    with pytest.raises(InputError, match="non-finite after step 2"):
        run(family, "a")
    assert not changed(before, metrics.load_checkpoint(Path("a")))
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


def test_an_unfinished_run_is_not_sampled(family):
    interrupt(family, "run", 5)
    with pytest.raises(InputError, match="not finished"):
        family.main(["--sample", "run"])


@pytest.mark.parametrize(
    "script, method, flags, cause",
    [
        (gan, "proregen", "--variant plus", "variant is paper there and plus here"),
        (gan, "proregen", "--set width_g=4", "width_g is 16 there and 4 here"),
        (vae, "proregen", "--swap", "swap is False there"),
        (ddpm, "proregen", "--size 64", "size is None there"),
        (gan, "naive", "--corr 0.9", "corr is 0.95 there"),
        (gan, "proregen", "--compile", "for training"),
    ],
)
def test_sampling_refuses_a_flag_that_it_would_ignore(family, script, method, flags, cause):
    run(script, "run", method=method)
    main = script.main if method == "proregen" else baselines.main
    with pytest.raises(InputError, match=cause):
        main(["--sample", "run", *flags.split()])
    assert not Path("samples").exists()
    main(["--sample", "run", "--samples", "2", *DEMO])  # flags that agree are welcome


def test_a_baseline_refuses_steps_that_it_would_not_take(family):
    run(gan, "a", method="naive")
    with pytest.raises(InputError, match="steps2 is 4 there and 50 here"):
        run(gan, "b", "--stage1", "a", "--steps2", "50", method="naive")
    with pytest.raises(InputError, match="lr_res would change nothing"):
        run(gan, "b", "--set", "lr_res=0.1", method="naive")
    assert run(gan, "b", "--stage1", "a", "--samples", "200", method="naive")["step"] == 8


def test_stored_settings_win_over_a_preset_that_has_changed(family, monkeypatch):
    commands = [], ["--steps2", "4"], ["--steps2", "3"], ["--set", "width_g=8"]
    for flags in commands:
        gan.main([*DEMO, *flags])
    before = {folder: contents(folder) for folder in Path("runs").iterdir()}
    assert len(before) == 3
    interrupt(gan, "half", 5)
    monkeypatch.setitem(gan.PRESETS, "demo", replace(gan.PRESETS["demo"], width_g=8, steps2=3))

    for flags in commands:
        gan.main([*DEMO, *flags])
    assert {folder: contents(folder) for folder in Path("runs").iterdir()} == before
    gan.main(["--out", "half"])
    assert not changed(metrics.load_checkpoint(min(before)), run(gan, "half"))
    gan.main(["--stage1", "half", "--out", "new"])
    s = metrics.load_results(Path("new"))["settings"]
    assert (s["width_g"], s["corr"], s["steps2"]) == (16, 0.95, 3)


def test_a_flag_gets_a_folder_of_its_own_when_an_older_run_has_the_plain_name(family, monkeypatch):
    gan.main(DEMO)
    monkeypatch.setitem(gan.PRESETS, "demo", replace(gan.PRESETS["demo"], head_blocks=1))
    for _ in range(2):
        gan.main([*DEMO, "--head-blocks", "1"])
    assert [run.name.split("seed0")[1] for run in sorted(Path("runs").iterdir())] == [
        "",
        "-head_blocks=1",
    ]


def test_set_overrides_any_setting(family):
    s = run(gan, "a", "--set", "lr_res=2e-4", "additive=False", "--set", "seed=3", "head=9")[
        "settings"
    ]
    assert (s["lr_res"], s["additive"], s["seed"], s["head"]) == (2e-4, False, 3, 9)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--set rate=1", "one of dataset, .*lr_res"),
        ("--set lr_res", "KEY=VALUE"),
        ("--set batch1=0", "a whole number above 0"),
        ("--set batch1=1.5", "a whole number"),
        ("--set lr_g=nan", "a number above 0"),
        ("--set ema=1", "below 1"),
        ("--set head=8", "7, 9, 10"),
        ("--set additive=maybe", "true, false"),
        ("--steps2 3 --set steps2=4", "both 3 and 4"),
    ],
)
def test_a_wrong_setting_names_the_right_ones(flags, cause):
    with pytest.raises(InputError, match=cause):
        gan.main(flags.split())


def test_more_steps_carry_a_finished_run_on(family, capsys):
    whole = run(gan, "whole", "--steps2", "6")
    run(gan, "a")
    Path("a/results-oracle.json").write_text("{}")
    assert not changed(whole, run(gan, "a", "--steps2", "6"))
    assert metrics.load_results(Path("a"))["settings"]["steps2"] == 6
    assert not Path("a/results-oracle.json").exists()
    with pytest.raises(InputError, match="steps2 is 6 there and 5 here"):
        run(gan, "a", "--steps2", "5")

    gan.main(DEMO)  # under runs/, the longer run has its own name, and the shorter one stays
    gan.main([*DEMO, "--steps2", "6"])
    assert "seed0-steps2=6 on cpu from step 8" in capsys.readouterr().out
    assert [metrics.load_checkpoint(run)["step"] for run in sorted(Path("runs").iterdir())] == [
        8,
        10,
    ]


@pytest.mark.parametrize("out", [[], ["--out", "runs/b"]])
def test_a_run_resumes_after_the_source_of_its_stage_one_is_deleted(family, monkeypatch, out):
    whole = run(gan, "source", "--steps1", "3")
    argv = [*DEMO, "--stage1", "source", *out]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gan, "step", stop)
        gan.main(argv)
    shutil.rmtree("source")
    gan.main(argv)
    (folder,) = Path("runs").iterdir()
    assert not changed(whole, metrics.load_checkpoint(folder))


def stop(*args):
    raise KeyboardInterrupt


def test_the_grid_is_large_and_is_there_before_the_end(family):
    interrupt(gan, "a", 3)
    assert min(Image.open("a/grid.png").size) > 560


@pytest.mark.parametrize("name", ["grid.png", "log.jsonl", "results.json"])
def test_the_users_files_are_not_overwritten(family, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    with pytest.raises(InputError, match=f"holds {name}"):
        run(gan, "mine")
    assert os.listdir("mine") == [name] and contents("mine") == {name: b"mine"}


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(family, monkeypatch):
    interrupt(gan, "a", 3)
    before = contents("a")

    def disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_full)
        with pytest.raises(OSError, match="checkpoint.pt could not be written: No space left"):
            run(gan, "a")
    assert contents("a") == before
    assert run(gan, "a")["step"] == 8


def test_sampling_that_is_stopped_promises_nothing_and_can_be_repeated(family, monkeypatch):
    run(gan, "run")
    saves, save = iter(range(100)), Image.Image.save
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(Image.Image, "save", lambda *a: stop() if next(saves) == 2 else save(*a))
        metrics.exit_on_error(lambda: gan.main(["--sample", "run"]))
    assert stopped.value.code == "Stopped."
    gan.main(["--sample", "run"])
    assert len(os.listdir("samples")) == 101
