"""The bookkeeping of a run. It stands once, so one family tries it."""

import errno
import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import baselines
import data
import ddpm
import gan
import metrics
import vae
from support import asking, files, notebook, runs, task
from support.errors import InputError

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import DEMO, changed, contents, interrupt, run
from PIL import Image


@pytest.fixture
def family(tiny_presets, quick_runs):
    return gan


def test_a_run_fills_its_folder_and_scores_the_same_again(family):
    family.SCRIPT.main([*DEMO, "--steps2", "3"])
    folder = Path(f"runs/proregen-{family.Settings.model}-cmnist-0.95-demo-seed0-steps2=3")
    held = contents(folder)
    assert set(held) == {
        "checkpoint.pt",
        "log.jsonl",
        "grid.png",
        "samples.npz",
        "results.json",
    }
    log = [json.loads(line) for line in held["log.jsonl"].splitlines()]
    assert [(r["stage"], r["step"]) for r in log] == [("I", 2), ("I", 4), ("II", 6), ("II", 7)]
    with np.load(folder / "samples.npz") as samples:
        assert samples["images"].shape == (100, 28, 28, 3) and samples["images"].dtype == np.uint8
        assert len(set(zip(samples["x1"], samples["x2"], strict=True))) == 100

    family.SCRIPT.main([*DEMO, "--steps2", "3"])
    assert contents(folder) == held  # a finished run is left alone
    metrics.main([str(folder), "--device", "cpu"])
    again = json.loads((folder / "results-oracle.json").read_text())
    assert again["minority"] == json.loads(held["results.json"])["minority"]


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
    interrupt(family, "a", 3)
    held = contents("a")
    with pytest.raises(InputError, match="seed is 0 there and 1 here"):
        run(family, "a", "--seed", "1")
    with pytest.raises(InputError, match="method is proregen there and naive here"):
        run(family, "a", method="naive")
    with FileLock("a/lock"), pytest.raises(InputError, match="another process"):
        run(family, "a")
    assert contents("a") == held


def test_a_damaged_or_newer_checkpoint_is_refused_and_left_alone(family):
    interrupt(family, "a", 3)
    path = Path("a/checkpoint.pt")
    good, middle = path.read_bytes(), path.stat().st_size // 2
    for damaged in b"", good[:middle], good[:middle] + b"\xff" * 500 + good[middle + 500 :]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            run(family, "a")
        assert path.read_bytes() == damaged
    torch.save({"format": runs.FORMAT + 1}, path)
    with pytest.raises(InputError, match="Update ProReGen"):
        run(family, "a")


def test_a_non_finite_loss_stops_the_run_and_keeps_its_checkpoint(family, monkeypatch):
    interrupt(family, "a", 3)
    before = runs.load_checkpoint(Path("a"))
    monkeypatch.setattr(data, "to_float", lambda images: images * torch.nan)
    with pytest.raises(InputError, match="non-finite by step 4"):
        run(family, "a")
    assert not changed(before, runs.load_checkpoint(Path("a")))
    assert not Path("a/results.json").exists()


def test_missing_inception_weights_stop_a_run_before_it_trains(family):
    with pytest.raises(InputError, match="Inception weights"):
        run(family, "a", "--features", "inception")
    assert not Path("a").exists()


@pytest.mark.parametrize("method", ["proregen", "naive"])
def test_sampling_from_a_finished_run(family, method):
    run(family, "run", method=method)
    right, wrong = (gan.SCRIPT, baselines)[:: 1 if method == "proregen" else -1]

    def sample(out, *flags, script=right):
        script.main(["--sample", "run", "--samples", "3", "--x1", "7", "--out", out, *flags])
        return contents(out)

    held = sample("a", "--x2", "3")
    rows = [json.loads(line) for line in held["metadata.jsonl"].splitlines()]
    assert rows == [{"file_name": f"00000{i}.png", "digit": "7", "colour": "3"} for i in range(3)]
    assert sample("b", "--x2", "3") == held != sample("c", "--x2", "3", "--seed", "1")
    with pytest.raises(InputError, match="--x2 10 is out of range"):
        sample("d", "--x2", "10")
    with pytest.raises(InputError, match="Use: python (gan|baselines).py --sample run"):
        sample("d", script=wrong)
    with pytest.raises(InputError, match="not empty"):
        sample("a")
    assert contents("a") == held


def test_an_unfinished_run_is_not_sampled(family):
    interrupt(family, "run", 5)
    with pytest.raises(InputError, match="not finished"):
        family.SCRIPT.main(["--sample", "run"])


@pytest.mark.parametrize(
    "script, method, flags, cause",
    [
        (gan, "proregen", "--set width_g=4", "width_g is 16 there and 4 here"),
        (vae, "proregen", "--swap", "swap is False there"),
        (ddpm, "proregen", "--size 64", "size is None there"),
        (gan, "naive", "--corr 0.9", "corr is 0.95 there"),
        (gan, "proregen", "--stage1 run", "for training"),
    ],
)
def test_sampling_refuses_a_flag_that_it_would_ignore(family, script, method, flags, cause):
    run(script, "run", method=method)
    main = script.SCRIPT.main if method == "proregen" else baselines.main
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
    whole = run(gan, "whole")
    interrupt(gan, "half", 5)
    monkeypatch.setitem(gan.PRESETS, "demo", replace(gan.PRESETS["demo"], width_g=8, steps2=3))
    assert not changed(whole, run(gan, "half"))
    s = run(gan, "new", "--stage1", "half")["settings"]
    assert (s["width_g"], s["steps2"]) == (16, 3)


def test_changed_code_trains_afresh_and_leaves_the_old_run_alone(family, monkeypatch, capsys):
    first = gan.SCRIPT.main(DEMO)
    held = contents(first)
    interrupt(gan, "half", 5)
    monkeypatch.setattr(metrics.Script, "code", lambda script: "other")
    second = gan.SCRIPT.main(DEMO)
    assert second.name.startswith(f"{first.name}-code=") and contents(first) == held
    assert gan.SCRIPT.main([*DEMO, "--where"]) == second and not capsys.readouterr().err
    assert gan.SCRIPT.main([*DEMO, "--stage1", str(first), "--where"]) not in (first, second)
    assert run(gan, "half")["step"] == 8 and "other code" in capsys.readouterr().err
    with pytest.raises(InputError, match="scores of other code"):
        gan.SCRIPT.main(["--out", str(first)])
    gan.SCRIPT.main(["--sample", str(first), "--samples", "1"])


def test_a_change_to_the_scoring_scores_a_run_again_and_trains_nothing(family, monkeypatch):
    folder = gan.SCRIPT.main(DEMO)
    metrics.main([str(folder)])
    before = contents(folder)
    monkeypatch.setattr(metrics, "frechet_distance", lambda real, fake: 123.0)
    assert runs.load_results(gan.SCRIPT.main(DEMO))["minority"]["frechet"] == 123
    assert contents(folder)["checkpoint.pt"] == before["checkpoint.pt"]
    assert all(before[name] in contents(folder).values() for name in before if ".json" in name)


def test_checkpoints_follow_the_clock_and_the_log_its_steps(family, monkeypatch):
    monkeypatch.setitem(gan.PRESETS, "demo", replace(gan.PRESETS["demo"], save_every=None))
    monkeypatch.setattr(notebook, "LOG_EVERY", 2)
    clock, saved, log, save = [0], [], notebook.Notebook.log, notebook.save_checkpoint
    monkeypatch.setattr(notebook.time, "monotonic", lambda: sum(clock))
    monkeypatch.setattr(notebook.Notebook, "log", lambda *a: clock.append(8) or log(*a))
    monkeypatch.setattr(
        notebook,
        "save_checkpoint",
        lambda run, state: saved.append(state["step"]) or save(run, state),
    )
    whole = run(gan, "a", "--steps1", "10")
    assert saved == [0, 4, 8, 10, 14]  # after 32 seconds, and at the end of a stage
    assert [row["step"] for row in whole["log"]] == [2, 4, 6, 8, 10, 12, 14]
    interrupt(gan, "b", 7, "--steps1", "10")
    assert runs.load_checkpoint(Path("b"))["step"] == 4
    assert not changed(whole, again := run(gan, "b")) and len(again["log"]) == 7


def test_a_colour_is_asked_for_by_name_or_number(digits):
    by_name, by_number = (asking.request(digits.layout, 0, x2, 1) for x2 in ("Blue", 6))
    assert (
        by_name.x2
        == by_number.x2
        == torch.tensor(data.PALETTE).sub(torch.eye(3)[2]).norm(dim=1).argmin()
    )
    assert asking.request(data.swapped(digits).layout, "blue", 0, 1).x1 == 6
    for layout, asked in (
        (digits.layout, ("blue", 0)),
        (replace(digits.layout, size=32), (0, "blue")),
    ):
        with pytest.raises(InputError, match="blue is out of range"):  # a digit, and own images
            asking.request(layout, *asked, 1)


def test_set_overrides_any_setting(family):
    s = run(gan, "a", "--set", "lr_res=2e-4", "for_photos=True", "--set", "seed=3", "width_res=16")[
        "settings"
    ]
    assert (s["lr_res"], s["for_photos"], s["seed"], s["width_res"]) == (2e-4, True, 3, 16)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--corr 99", "0.99 or 99%"),
        ("--corr 1.0", "no minority"),
        ("--dataset imagenet", "cmnist"),
        ("--steps1 -5", "whole number from 0"),
        ("--samples 1000001", "to 1,000,000"),
        ("--device cuda:99", "finds no cuda:99"),
        ("--set rate=1", "no setting rate.*lr_res"),
        ("--set reader=2", "no setting reader"),
        ("--set lr_res", "KEY=VALUE"),
        ("--set batch1=0", "a whole number from 1"),
        ("--set batch1=1.5", "a whole number"),
        ("--set lr_g=nan", "a number from"),
        ("--ema 2", "not a share"),
        ("--width-res 3", "16, 32"),
        ("--evenness 0.5", "would change nothing"),
        ("--set for_photos=maybe", "true, false"),
        ("--steps2 3 --set steps2=4", "both 3 and 4"),
    ],
)
def test_a_wrong_setting_names_the_right_ones(flags, cause):
    with pytest.raises(InputError, match=cause):
        gan.SCRIPT.main(flags.split())


def test_more_steps_carry_a_finished_run_on(family, capsys):
    shorter = run(gan, "a")
    Path("a/second-oracle.json").write_text("{}")
    assert run(gan, "a", "--steps2", "6")["log"][:-1] == shorter["log"]
    assert runs.load_results(Path("a"))["settings"]["steps2"] == 6
    assert not Path("a/second-oracle.json").exists()
    with pytest.raises(InputError, match="steps2 is 6 there and 5 here"):
        run(gan, "a", "--steps2", "5")


def test_a_run_resumes_after_the_source_of_its_stage_one_is_deleted(family):
    whole = run(gan, "source", "--steps1", "3")
    interrupt(gan, "b", 3, "--stage1", "source")
    shutil.rmtree("source")
    assert not changed(whole, run(gan, "b", "--stage1", "source"))


def test_a_stopped_run_does_not_draw_its_samples_again(family, monkeypatch, capsys):
    monkeypatch.setattr(task, "PART", 40)
    run(gan, "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "save_samples", stop)
        run(gan, "a")
    assert "Drawing samples: 80 of 100" in capsys.readouterr().out
    run(gan, "a")
    assert "Drawing" not in capsys.readouterr().out and set(contents("a")) == set(contents("whole"))
    assert np.array_equal(*(np.load(f"{name}/samples.npz")["images"] for name in ("a", "whole")))


@pytest.mark.parametrize("lost", ["res.", "mjr.G_ema.colours.bias"])
def test_a_checkpoint_that_lacks_weights_is_refused(family, lost):
    state = run(gan, "a")
    state["weights"] = {k: w for k, w in state["weights"].items() if not k.startswith(lost)}
    runs.save_checkpoint(Path("a"), state)
    with pytest.raises(InputError, match="do not fit.*Missing"):
        gan.SCRIPT.main(["--sample", "a"])


def stop(*args):
    raise KeyboardInterrupt


def test_the_grid_is_there_before_the_end(family):
    interrupt(gan, "a", 3)
    assert Path("a/grid.png").exists()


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
        metrics.exit_on_error(lambda: gan.SCRIPT.main(["--sample", "run"]))
    assert stopped.value.code == "Stopped."
    gan.SCRIPT.main(["--sample", "run"])
    assert len(os.listdir("samples")) == 101
    gan.SCRIPT.main(["--sample", "run"])
    gan.SCRIPT.main(["--sample", "run", "--seed", "0"])
    assert contents("samples-3") == contents("samples") != contents("samples-2")


def test_a_finished_run_stays_whole_until_the_longer_one_is(family):
    run(gan, "a")
    finished = contents("a")
    interrupt(gan, "a", 3, "--steps2", "6000")
    assert contents("a") == finished and run(gan, "a")["step"] == 8
    gan.SCRIPT.main(["--sample", "a", "--samples", "1"])
    interrupt(gan, "a", 3, "--steps2", "8")
    assert run(gan, "a", "--steps2", "8")["step"] == 12 and not Path("a/steps2=8").exists()
    interrupt(gan, "b", 7, "--steps2", "6000")  # a run that has not finished can be shortened
    assert run(gan, "b", "--steps2", "6")["step"] == 10


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_at_the_end_of_its_step(family, monkeypatch, number):
    whole, log, steps = run(gan, "whole", "--save-every", "50"), notebook.Run.log, iter(range(99))
    handler = signal.getsignal(number)

    def signal_and_log(*args):
        if next(steps) == 4:
            signal.raise_signal(number)
        log(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="resumes"):
        patch.setattr(notebook.Run, "log", signal_and_log)
        run(gan, "a", "--save-every", "50")
    assert runs.load_checkpoint(Path("a"))["step"] == 5 and signal.getsignal(number) == handler
    assert not changed(whole, run(gan, "a"))


@pytest.mark.parametrize("part", ["weights", "settings"])
def test_a_checkpoint_that_lacks_a_part_is_damaged(family, part):
    state = run(gan, "a")
    del state[part]
    torch.save(state, "a/checkpoint.pt")
    with pytest.raises(InputError, match=f"damaged: it has no {part}"):
        gan.SCRIPT.main(["--sample", "a"])
