"""The project as a shell meets it: the scripts' exits and the side-by-side picture."""

import subprocess
import sys
from pathlib import Path

import baselines
import gan
from support import runs
from support.errors import InputError
from tools import compare, rows

import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "command", ["baselines.py --sample", "-m beyond.edit --sample", "metrics.py"]
)
def test_a_script_ends_on_bad_input_with_one_line(command):
    words = [sys.executable, *command.split(), "nowhere"]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: nowhere ") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "minority, unseen, caption",
    [
        (0.98, None, "ProReGen-GAN: 98% of rare pairs right"),
        (0.98, 0.25, "ProReGen-GAN: 98% right, 25% if unseen"),
        (None, 0.25, "ProReGen-GAN: 25% of rare pairs right"),
        (None, None, "ProReGen-GAN"),
    ],
)
def test_a_caption_counts_the_pairs_with_no_training_image(minority, unseen, caption):
    results = rows.read(ROOT / "docs/results.jsonl")[0] | {"settings": vars(gan.Settings())}
    results["format"] = runs.FORMAT
    results["minority"] = minority and {"correctness": minority}
    results["unseen"] = unseen and {"correctness": unseen}
    assert compare.caption(results) == caption


def test_compare_shows_each_runs_scores_and_grid(capsys):
    flags = "--preset demo --corr 0.95 --device cpu --steps1 1 --steps2 1 --samples 100"
    gan.SCRIPT.main([*flags.split(), "--out", "a"])
    baselines.main([*flags.split(), "--method", "naive", "--out", "b"])
    capsys.readouterr()
    compare.main(["b", "a", "--out", "both.png"])
    naive, ours = capsys.readouterr().out.splitlines()[3:5]
    minority = compare.load_results(Path("a"))["minority"]["correctness"]
    assert naive.startswith("Naive GAN") and ours.split()[2] == f"{minority:.3f}"
    compare.main(["b", "a", "--out", "both.png"])  # it replaces its own picture, and no other
    before = Path("a/grid.png").read_bytes()
    with pytest.raises(InputError, match="no earlier comparison"):
        compare.main(["b", "--out", "a/grid.png"])
    assert Path("a/grid.png").read_bytes() == before
    picture, grid = Image.open("both.png"), Image.open("a/grid.png")
    right, top = picture.width - compare.MARGIN, compare.CAPTION
    assert (
        picture.crop((right - grid.width, top, right, top + grid.height)).tobytes()
        == grid.tobytes()
    )
