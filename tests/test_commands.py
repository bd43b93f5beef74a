"""The project as a shell meets it: run_all.sh, the scripts' exits and the side-by-side picture."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import baselines
import gan
from tools import bench, compare

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run_all(tmp_path):
    """A copy of run_all.sh, in a folder where this Python stands in for a finished install."""
    clone = tmp_path / "a clone"
    python = clone / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    shutil.copy(ROOT / "run_all.sh", clone)
    for name in "pyproject.toml", ".venv/installed.toml":
        (clone / name).touch()

    def run(*args, **env):
        command = ["bash", clone / "run_all.sh", *args]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_each_listed_command_is_accepted_and_has_its_own_folder(run_all, monkeypatch, preset):
    folders = []
    for script in baselines.FAMILIES.values():

        def note(make_model, s, args, script=script):
            assert s.preset == preset and (args.stage1 is None or args.stage1 in folders)
            folders.append(args.out or script.default_folder(s))

        monkeypatch.setattr(script, "experiment", note)
        monkeypatch.setattr(script, "load_checkpoint", lambda run: {"settings": {"steps1": 1}})
    *lines, last = run_all("list", PRESET=preset).stdout.splitlines()
    assert last.endswith(f"python -m tools.bench --preset {preset}")
    for _, name, *flags in map(shlex.split, lines):
        {**baselines.FAMILIES, "baselines": baselines}[Path(name).stem].main(flags)
    assert len(set(folders)) == len(lines) >= 3 * len(baselines.FAMILIES)


def test_run_all_refuses_what_it_does_not_know(run_all):
    for result, cause in (
        (run_all("dmeo"), "dmeo"),
        (run_all("list", PRESET="big"), "PRESET is big"),
    ):
        assert result.returncode != 0 and cause in result.stderr and not result.stdout


@pytest.mark.parametrize("name", [*baselines.FAMILIES, "baselines"])
def test_a_script_ends_on_bad_input_with_one_line(name):
    command = [sys.executable, ROOT / f"{name}.py", "--sample", "nowhere"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: nowhere holds no") and result.stderr.count("\n") == 1


def test_compare_shows_each_runs_scores_and_grid(capsys):
    flags = "--preset demo --corr 0.95 --device cpu --steps1 1 --steps2 1 --samples 100"
    gan.main([*flags.split(), "--out", "a"])
    baselines.main([*flags.split(), "--method", "naive", "--out", "b"])
    capsys.readouterr()
    compare.main(["b", "a", "--out", "both.png"])
    naive, ours = capsys.readouterr().out.splitlines()[3:5]
    minority = compare.metrics.load_results(Path("a"))["minority"]["correctness"]
    assert naive.startswith("Naive GAN") and ours.split()[3] == f"{minority:.3f}"
    picture, grid = Image.open("both.png"), Image.open("a/grid.png")
    right, top, side = picture.width - compare.MARGIN, compare.CAPTION, compare.WIDTH
    shown = picture.crop((right - side, top, right, top + side))
    assert shown.resize(grid.size, Image.Resampling.NEAREST).tobytes() == grid.tobytes()


def test_the_benchmark_counts_an_epoch_over_each_stages_own_images(monkeypatch, capsys):
    measure = bench.seconds_per_step
    monkeypatch.setattr(bench, "BATCH", 2)
    monkeypatch.setattr(bench, "seconds_per_step", lambda *args: [1.0 for _ in measure(*args)])
    bench.main(["--preset", "demo", "--steps", "1", "--device", "cpu"])
    rows = {row[:14].strip(): row[14:].split() for row in capsys.readouterr().out.splitlines()}
    assert rows["gan  stage II"] == ["51,270", "1.0000", "36.0", "0.018"]  # 72 of 4,000 images
    assert rows["ddpm naive"][1:] == ["1.0000", "2000.0", "1.000"]
