"""run_all.sh: what it lists, that each kind of line runs, and how it goes through them."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import data
import metrics
from tools import grid, missing, panels, report, rows

import pytest
from torch import nn

ROOT = Path(__file__).parent.parent
PYTHON = ".venv/bin/python"


@pytest.fixture
def run_all():
    """A copy of run_all.sh. Its Python notes each call, and fails those that hold $FAIL."""
    clone = Path("a clone")
    (clone / ".venv/bin").mkdir(parents=True)
    (clone / PYTHON).write_text(
        '#!/bin/bash\necho "$*" >>calls\n'
        "[[ $* != *--find-jobs ]] || { echo 3; exit; }\n"
        "[[ $* != *check* || $* == *--capture ]] || cat >/dev/null\n"
        '[[ $* != *"${FAIL:-none}"* ]]\n'
    )
    (clone / PYTHON).chmod(0o755)
    shutil.copy(ROOT / "run_all.sh", clone)
    for name in "pyproject.toml", ".venv/installed.toml":
        (clone / name).touch()

    Path("data/celeba").mkdir(parents=True)

    def run(*args, **env):
        env = {"PROREGEN_DATA": str(Path("data").resolve())} | env
        unset = dict.fromkeys(("DATASET", "FAMILY", "SEEDS", "PRESET", "JOBS", "OWN_PYTHON"), "")
        command, env = ["bash", clone / "run_all.sh", *args], os.environ | unset | env
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def calls():
    return Path("a clone/calls").read_text().splitlines()


def parsed(command):
    """The name of a listed command's module, and its flags."""
    name, *words = (word for word in shlex.split(command)[1:] if word != "-m")
    return name.removesuffix(".py"), words


def call(line, run):
    """As a shell would, with `run` for each command: first those in $( ), which name a folder."""
    if " && { " in line:
        return [call(part, run) for part in line.removesuffix("; }").split(" && { ")]
    while "$(" in line:  # the innermost first
        line = re.sub(r"\$\(([^()]*)\)", lambda inner: str(run(inner[1])), line)
    if line.startswith("run="):
        line = line.partition("|| ")[2].replace("$run", line[4:].partition(";")[0])
    return run(line)


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_each_run_is_listed_once_and_needs_only_earlier_waves(run_all, preset):
    names, earlier = [], set()
    for wave in "12":
        lines = run_all("list", wave, PRESET=preset, SEEDS="1").stdout.splitlines()
        assert all(grid.needed_by(line) in (earlier or {None}) for line in lines)
        earlier = set(lines)
        names += [grid.run_of(line) for line in lines if not line.startswith("run=")]
    assert len(set(names)) == len(names)
    experiments = {e for e, _ in names}
    cells = {e for name in data.BUILDERS for line in report.lines_of(preset, name) for e in line}
    plain = {
        e
        for e in experiments
        if e.changes in ("", "guidance=1.0" * ("celeba" in e.dataset))
        and e.model not in ("edit", "continuous")
    }
    assert {e for e in plain if not e.corr.startswith("0.999")} == cells


def test_each_kind_of_line_runs(
    run_all, tiny_presets, hasty_oracle, quick_runs, monkeypatch, capsys
):
    def run(command):
        name, words = parsed(command)
        module = importlib.import_module(name)
        getattr(module, "SCRIPT", module).main(words)
        return capsys.readouterr().out.strip()

    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    monkeypatch.setattr(metrics, "load_inception", lambda data_dir: pooled)
    listed = run_all("list", PRESET="demo", SEEDS="0", DATASET="cmnist", FAMILY="gan edit").stdout
    listed = re.sub(r"\b(0\.9\d+|balanced)\b", "0.95", listed)  # a kind, whatever its strength
    listed = listed.replace("tools.downstream", "tools.downstream --steps 10")
    for line in (kinds := dict.fromkeys(listed.splitlines())):
        call(line, run)
    parts = {part for line in kinds for part in line.split(" && ")}
    assert len(list(Path("runs").glob("*/*.json"))) == len(parts) > 15


def test_the_grid_is_narrowed_by_dataset_family_and_seed(run_all):
    lines = run_all("list", PRESET="small").stdout.splitlines()
    some = run_all("list", PRESET="small", DATASET="celeba, ccifar", FAMILY="ddpm", SEEDS="2 0 2")
    wanted = r"ddpm.* --dataset (celeba|ccifar) .*--seed [02]"
    assert some.stdout.splitlines() == [line for line in lines if re.search(wanted, line)] != []


@pytest.mark.parametrize("jobs", ["1", "4"])
def test_a_failure_is_named_at_the_end_and_stops_nothing(run_all, jobs):
    narrowed = {"PRESET": "small", "DATASET": "ccifar celeba", "SEEDS": "0"}
    narrowed["PROREGEN_DATA"] = "no celeba"
    failing = "ddpm.py --dataset ccifar --preset small --corr 0.9 --seed 0"
    result = run_all(**narrowed, JOBS=jobs, FAIL=failing)
    listed = run_all("list", **narrowed).stdout.replace(f"{PYTHON} ", "").splitlines()
    ran, last = [call for call in calls() if "-m tools." not in call], calls()[-1]
    assert [call.split()[1] for call in calls()[:2]] == ["tools.check"] * 2
    ran = [call.removesuffix(" --stage1 ") for call in ran if "--where" not in call]
    listed = [line.partition(" --stage1 ")[0] for line in listed]
    assert sorted(ran) == sorted(listed) and not any("celeba" in line for line in listed)
    assert last == "-m tools.claims runs" and f"{len(ran)} runs lie ahead" in result.stdout
    summary, failed = result.stdout.splitlines()[-2:]
    assert "failed: 1. Skipped CelebA" in summary and failed == f"{PYTHON} {failing}"
    assert result.returncode == 1 and run_all(**narrowed, JOBS=jobs).returncode == 0


@pytest.mark.parametrize(
    "args, env, cause",
    [
        (["dmeo"], {}, "dmeo"),
        (["list", "3"], {}, "no wave 3"),
        (["list"], {"PRESET": "big"}, "PRESET is big"),
        ([], {"DATASET": "mnist"}, "DATASET has 'mnist'"),
        ([], {"SEEDS": "0;ls"}, "SEEDS has '0;ls'"),
        ([], {"JOBS": "0"}, "JOBS is 0"),
        ([], {"DATASET": "celeba", "FAMILY": "vae"}, "no vae run on celeba"),
    ],
)
def test_it_refuses_what_it_does_not_know(run_all, args, env, cause):
    result = run_all(*args, **env)
    assert result.returncode != 0 and cause in result.stderr and not result.stdout


def test_the_papers_figures_come_first_seed_by_seed_and_the_report_after_each(run_all):
    run_all(JOBS="1", DATASET="ccifar mnistcorr", SEEDS="0 1", FAIL="--capture")
    parts = "\n".join(calls()[2:]).split("-m tools.report runs")[:8]
    assert all("--no-compile" in line for part in parts for line in part.strip().splitlines())
    found = [
        {
            (
                "edit" in line or "--steps1" in line,
                *re.search(r"set (\w+).*seed (\d)", line).groups(),
            )
            for line in part.strip().splitlines()
        }
        for part in parts
    ]
    order = [
        (ours, name, seed)
        for ours in (False, True)
        for seed in "01"
        for name in ("mnistcorr", "ccifar")
    ]
    assert found == [{part} for part in order]


def test_a_failed_check_stops_the_grid_and_an_own_python_is_used_as_it_is(run_all):
    Path("a clone/.venv").rename("a clone/my env")
    result = run_all(PRESET="small", OWN_PYTHON="my env/bin/python", FAIL="tools.check")
    assert result.returncode != 0 and len(calls()) == 3 and not Path("a clone/.venv").exists()


def test_by_default_the_preset_is_small_and_the_machine_says_how_many_jobs(run_all):
    shown = run_all(DATASET="ccifar", FAMILY="edit", SEEDS="0").stdout
    assert "Using the small preset" in shown and "3 at a time" in shown


def test_missing_lists_what_has_no_row_by_need_and_each_line_after_its_stage_one(
    run_all, monkeypatch
):
    monkeypatch.setattr(panels, "strip_of", lambda e: Path("strip.png"))
    lines = run_all("list", DATASET="cmnist", FAMILY="gan", SEEDS="0 1").stdout.splitlines()
    assert set(everything := missing.missing(lines, {})) == set(lines)
    assert list(everything.values()) == sorted(everything.values())
    assert list(everything.values()).count(2) == 14  # two more strengths of six, and softer twice

    def lacking(*done):
        found = [{"format": 5, "settings": vars(grid.settings_of(line))} for line in done]
        return missing.missing(lines, rows.pool([row | {"features": "oracle"} for row in found]))

    ours, theirs = (
        next(line for line in lines if re.search(rf"{name} .* 0\.98 --seed 0", line))
        for name in ("python gan.py", "published")
    )
    left = list(lacking(ours))
    assert everything[ours] == 1 and left.index(ours) == left.index(theirs) - 1
    assert set(lines) - lacking(ours, theirs).keys() == {ours, theirs}
    scored = [line for line in lacking(*lines) if grid.needed_by(line)]
    assert scored == [line for line in everything if "run=" in line]  # a row lacks their scores
    monkeypatch.setattr(panels, "strip_of", lambda e: None)
    assert sum("--method" in line for line in lacking(*lines)) == 2  # for panel B


def test_a_run_that_is_scored_on_features_of_its_own_is_not_missing():
    line = "python -m beyond.continuous --preset small --seed 0"
    (row,) = (row for row in rows.read(rows.ROWS) if row["command"] == line)
    assert row["features"] == "shape"
    assert line in missing.missing([line], {}) and not missing.missing([line], rows.pool([row]))
