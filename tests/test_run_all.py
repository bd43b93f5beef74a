"""The grid: what it lists, that each kind of job runs, and how the runner goes through them."""

import os
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import metrics
from support.errors import InputError
from tools import grid, plots, rows, run_all, scripts

import pytest
from torch import nn

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    for name in "DATASET", "FAMILY", "SEEDS", "PRESET", "JOBS":
        monkeypatch.delenv(name, raising=False)
    yield
    grid.script_and_code.cache_clear(), grid.scoring_code.cache_clear()


def listed(capsys, *words):
    run_all.main(list(words))
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_each_run_is_one_job_after_the_job_that_it_needs(preset):
    jobs = grid.jobs(preset, [1])
    assert all(job.needs in jobs[:i] for i, job in enumerate(jobs) if job.needs)
    trained = [job for job in jobs if not job.scores_only]
    assert (
        len({job.experiment for job in trained})
        == len({job.folder for job in trained})
        == len(trained)
    )


def test_the_waves_are_plain_commands_of_which_the_second_needs_only_the_first(capsys, monkeypatch):
    monkeypatch.setenv("DATASET", "cmnist, ccifar"), monkeypatch.setenv("SEEDS", "2 2")
    first, second = listed(capsys, "list", "1"), listed(capsys, "list", "2")
    assert not any("runs/" in line for line in first) and "$" not in "".join(first + second)
    jobs = run_all.chosen_jobs()
    made = {str(job.folder) for job in jobs if not job.needs}
    assert all(made & set(shlex.split(line)) for line in second)
    assert sum(line.count("&&") + 1 for line in first + second) == len(jobs)
    assert {(job.dataset, job.seed) for job in jobs} == {("cmnist", 2), ("ccifar", 2)}


def test_each_kind_of_job_runs_into_the_folder_that_the_grid_names(
    tiny_presets, hasty_oracle, quick_runs, monkeypatch
):
    grid.script_and_code.cache_clear()
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    monkeypatch.setattr(metrics, "load_inception", lambda data_dir: pooled)
    jobs = [job for job in grid.jobs("demo", [0], ["cmnist"], ["gan"]) if job.corr == "0.95"]
    kinds = {(job.name, bool(job.needs), job.needs and job.needs.name): job for job in jobs[::-1]}
    assert len(kinds) > 7
    for job in (job for job in jobs if job in kinds.values()):
        words = [word for word in shlex.split(job.command()) if word != "-m"][2:]
        getattr(own := scripts.module(job.name), "SCRIPT", own).main(words)
        assert job.is_finished()


@pytest.mark.parametrize(
    "env, cause",
    [
        ({"PRESET": "big"}, "PRESET has 'big'"),
        ({"DATASET": "mnist"}, "DATASET has 'mnist'"),
        ({"SEEDS": "0;ls"}, "SEEDS has '0;ls'"),
        ({"JOBS": "0"}, "JOBS has '0'"),
        ({"DATASET": "celeba", "FAMILY": "vae"}, "no vae run on celeba"),
    ],
)
def test_it_refuses_what_it_does_not_know(monkeypatch, env, cause):
    monkeypatch.setattr(os, "environ", os.environ | env)
    with pytest.raises(InputError, match=cause):
        run_all.main(["all"])


def test_the_shell_script_hands_its_commands_on():
    Path("python").write_text('#!/bin/bash\necho "$*"\n'), Path("python").chmod(0o755)
    env = os.environ | {"OWN_PYTHON": str(Path("python").resolve())}
    shown = [
        subprocess.run(
            ["bash", ROOT / "run_all.sh", *words], env=env, capture_output=True, text=True
        )
        for words in ([], ["list", "2"], ["dmeo"])
    ]
    assert shown[0].stdout.endswith("run_all all\n") and shown[1].stdout.endswith("list 2\n")
    assert shown[2].returncode and "unknown command dmeo" in shown[2].stderr


@pytest.fixture
def stand_ins(monkeypatch):
    """Each job is a line of Python, by its method. The jobs are those at one point of the grid."""
    programs = {}
    monkeypatch.setattr(
        grid.Job,
        "command",
        lambda job, more=(): shlex.join(
            ["python", "-c", programs.get(job.settings.method, "pass")]
        ),
    )
    jobs = [grid.Job(kind, "cmnist", "gan", "0.99", "small", 0) for kind in grid.USUAL]
    return programs, jobs


def test_a_failure_is_tried_again_alone_and_holds_up_only_what_needs_it(
    stand_ins, monkeypatch, capsys
):
    programs, jobs = stand_ins
    programs["proregen"] = "import os; exit(not os.path.exists('once') and bool(open('once', 'w')))"
    programs["plus"], programs["naive"] = "open('once')", "print('why'); exit(1)"
    monkeypatch.setenv("JOBS", "2"), monkeypatch.setenv("FAMILY", "gan")
    monkeypatch.setattr(run_all, "check", lambda jobs: ())
    monkeypatch.setattr(run_all, "tool", lambda *words: subprocess.CompletedProcess(words, 0))
    with pytest.raises(SystemExit) as end:
        run_all.run_grid(jobs)
    text, (log,) = capsys.readouterr().out, Path("runs/logs").glob("naive*")
    assert end.value.code and text.count("FAILED") == 3 and text.count("] done") == 4
    assert "failed: 1." in text and log.read_text() == "why\nwhy\n"


def test_an_interruption_leaves_no_job_running(stand_ins, monkeypatch):
    programs, jobs = stand_ins
    programs["proregen"], runner = "import time; time.sleep(60)", run_all.Runner()
    monkeypatch.setattr(run_all, "print", lambda *a, **k: sys.exit(), raising=False)
    with pytest.raises(SystemExit):
        runner.run(jobs, 2)
    assert sorted(process.poll() for process in runner.processes) == [-15, 0]


def test_missing_lists_what_has_no_row_by_need_and_each_job_after_its_stage_one(monkeypatch):
    monkeypatch.setattr(plots, "strip_of", lambda e: Path("strip.png"))
    jobs = grid.jobs("small", [0, 1], ["cmnist"], ["gan"])
    assert set(everything := run_all.missing(jobs, {})) == set(jobs)
    assert list(everything.values()) == sorted(everything.values())

    def lacking(*done):
        found = [{"format": 5, "settings": asdict(job.settings)} for job in done]
        return run_all.missing(jobs, rows.pool([row | {"features": "oracle"} for row in found]))

    ours, *theirs = (grid.Job(k, "cmnist", "gan", "0.98", "small", 0) for k in grid.USUAL[:3])
    assert ours in lacking(ours) and set(jobs) - lacking(ours, *theirs).keys() == {ours, *theirs}
    assert {job for job in jobs if job.scores_only} <= lacking(*jobs).keys()
    monkeypatch.setattr(plots, "strip_of", lambda e: None)
    assert sum(job.name == "baselines" for job in lacking(*jobs)) == 2  # for panel B


def test_a_run_that_is_scored_on_features_of_its_own_is_not_missing():
    job = grid.Job(grid.CONTINUOUS[0], "cmnist", "vae", "none", "small", 0)
    assert run_all.missing([job], {}) and not run_all.missing(
        [job], rows.pool(rows.read(rows.ROWS))
    )
