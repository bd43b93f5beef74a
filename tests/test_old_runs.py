"""What a release stored opens in every later one. tests/release/record.py made these runs."""

import importlib
import json
import shutil
import tarfile
from pathlib import Path

import data
import gan
import metrics
from support import asking, runs
from tools import api, export, rows
from tools.rows import TWO_STAGES

import numpy as np
import pytest
import torch
from helpers import contents
from PIL import Image


def listed(archive):
    with tarfile.open(archive) as files:
        found = json.load(files.extractfile("runs.json"))
    return [pytest.param((archive, r), id=f"{archive.name[:7]}-{r['run'][5:]}") for r in found]


ARCHIVES = sorted(Path(__file__).parent.glob("release/format*.tar.xz"))


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folders = {archive: tmp_path_factory.mktemp("release") for archive in ARCHIVES}
    for archive, folder in folders.items():
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
    return folders


@pytest.fixture(params=[run for archive in ARCHIVES for run in listed(archive)])
def stored(request, unpacked, hasty_oracle, quick_runs, tiny_presets):
    """A run's script, and its folder, in a copy of all that the release left."""
    archive, run = request.param
    shutil.copytree(unpacked[archive], ".", dirs_exist_ok=True)
    module = importlib.import_module(run["script"])
    return getattr(module, "SCRIPT", module).main, Path(run["run"])


def assert_same_pixels(name):
    ours, theirs = (
        np.stack([Image.open(path) for path in sorted(folder.glob("*.png"))]).astype(int)
        for folder in (Path("samples"), Path("expected", name))
    )
    assert abs(ours - theirs).max() <= 1  # another CPU may round otherwise
    assert abs(ours - theirs).mean() < 0.02


def stage_one(run):
    return runs.stage_one(runs.load_checkpoint(run))


def test_a_run_is_sampled_scored_and_lent_or_else_resumed(stored):
    main, run = stored
    before, state = contents(run), runs.load_checkpoint(run)
    if "results.json" not in before:
        main(["--out", str(run)])
        if (was := state["format"]) < runs.FORMAT:
            assert contents(run)[f"checkpoint-format{was}.pt"] == before["checkpoint.pt"]
        assert runs.load_results(run)["format"] == runs.FORMAT
        if (
            state["settings"]["method"] in TWO_STAGES
            and "single" not in run.name
            and state["step"] >= state["settings"]["steps1"]
        ):
            assert all(w.equal(stage_one(run)[name]) for name, w in runs.stage_one(state).items())
        return

    if state["format"] < runs.FORMAT:  # today's is refused or scored again, if its code is other
        main(["--out", str(run)])
    assert contents(run) == before
    is_editor = state["settings"]["model"] == "edit"
    if not is_editor or state["format"] >= 3:  # earlier, its sample had unchanged images too
        main(["--sample", str(run), "--samples", "4", *["--anyway", "--no-full-size"] * is_editor])
        assert_same_pixels(run.name)
    (run / "results.json").unlink()  # as a message advises, if it is damaged
    main(["--out", str(run)])
    assert contents(run)["checkpoint.pt"] == before["checkpoint.pt"]
    (run / "results.json").write_bytes(before["results.json"])
    if state["settings"]["model"] == "continuous":  # it has no oracle, and lends nothing
        return
    metrics.main([str(run)])
    again, first = (
        json.loads((run / f).read_text()) for f in ("results-oracle.json", "results.json")
    )
    assert again["minority"]["n_judged"] > 0 and rows.experiment_of(again) == rows.experiment_of(
        first
    )
    if not is_editor and "single" not in run.name:
        main(["--stage1", str(run), "--samples", "4", "--out", "new"])
        assert all(w.equal(stage_one(Path("new"))[name]) for name, w in stage_one(run).items())


@pytest.fixture
def format_2(unpacked, hasty_oracle):
    shutil.copytree(unpacked[ARCHIVES[1]], ".", dirs_exist_ok=True)


def test_an_old_export_is_sampled_and_an_old_run_is_exported(format_2):
    export.main(["runs/gan", "--out", "again"])
    for run in "runs/exported", "again":
        shutil.rmtree("samples", ignore_errors=True)
        gan.SCRIPT.main(["--sample", run, "--samples", "4"])
        assert_same_pixels("exported")


def test_an_old_folder_keeps_its_split_its_pixels_and_its_order_of_classes(format_2):
    dataset = api.load("runs/gan-photos").dataset
    then = data.load_samples(Path("expected/photos-train.npz"), dataset.layout)
    assert dataset.layout.x2_names == ("10", "9")
    assert all(vars(then)[key].equal(vars(dataset.train)[key]) for key in ("images", "x1", "x2"))


@pytest.mark.parametrize("name", ["edit", "edit-photos"])
def test_an_old_editor_makes_the_same_edits(format_2, name):
    run = api.load(f"runs/{name}")
    edits = run.draw(asking.request(run.layout, None, None, 4), seed=0, anyway=True).images
    then = np.stack([Image.open(path) for path in sorted(Path("expected", name).glob("*.png"))])
    assert (edits.permute(0, 2, 3, 1) - torch.from_numpy(then).int()).abs().max() <= 1


def test_an_old_run_that_lacks_only_its_scores_gets_them_in_its_own_format(format_2):
    Path("runs/gan-plus/results.json").unlink()
    before = Path("runs/gan-plus/checkpoint.pt").read_bytes()
    gan.SCRIPT.main(["--out", "runs/gan-plus"])
    assert Path("runs/gan-plus/checkpoint.pt").read_bytes() == before
    assert "format 2, plus" in rows.experiment_of(rows.read(Path("runs/gan-plus"))[0]).changes


def test_a_run_of_format_3_is_todays_unless_its_stage_two_has_changed(unpacked, hasty_oracle):
    shutil.copytree(unpacked[ARCHIVES[2]], ".", dirs_exist_ok=True)
    marked = {
        run.name
        for run in rows.run_folders(Path("runs"))
        if "format 3" in rows.experiment_of(rows.read(run)[0]).changes
    }
    assert marked == {"ddpm-epsilon", "ddpm-v"} | {
        run.name for run in rows.run_folders(Path("runs")) if "published" in run.name
    }
    before = runs.load_checkpoint(Path("runs/gan-in-stage-2"))
    gan.SCRIPT.main(["--out", "runs/gan-in-stage-2", "--steps2", "6"])
    log = runs.load_checkpoint(Path("runs/gan-in-stage-2"))["log"]
    assert log[:3] == before["log"] and log[-1]["step"] == 10  # its stage II was not begun again
    assert api.load("runs/gan").sample(0, "blue", 1).equal(api.load("runs/gan").sample(0, 6, 1))


def test_a_run_of_format_4_is_proregen_plus_and_its_old_command_finishes_it(unpacked, hasty_oracle):
    shutil.copytree(unpacked[ARCHIVES[3]], ".", dirs_exist_ok=True)
    assert rows.experiment_of(rows.read(Path("runs/gan"))[0]).method == "plus"
    listed = {run["run"]: run["flags"] for run in json.loads(Path("runs.json").read_text())}
    run = Path("runs/gan-in-stage-2")
    before = runs.load_checkpoint(run)
    for _ in range(2):  # by the second time, it has today's format
        gan.SCRIPT.main([*listed[str(run)].split(), "--out", str(run)])
    after = runs.load_checkpoint(run)
    assert after["log"][:3] == before["log"] and after["settings"] == before["settings"]
    assert (after["settings"]["m_error"], after["step"]) == (0.5, 8)
    assert api.train("gan", out=run).results["command"].startswith("python -m beyond.plus")
