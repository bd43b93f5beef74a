"""Plain calls, a method and a set of one's own, and the tutorial."""

import json
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import data
import metrics
import vae
from beyond import latent
from support import asking
from support.errors import InputError
from tools import api, compare, explain, export, report

import pytest
import torch
from helpers import DEMO, run

ROOT = Path(__file__).parent.parent


def test_the_plain_calls_write_nothing_and_always_train(family, quick_runs, capsys):
    s = family.preset("demo", "cmnist")
    dataset = data.load(s)
    model, weights = family.ProReGen(dataset.layout, s), []
    for _ in range(2):
        family.train(model, dataset.train, s)
        weights.append(torch.cat([w.flatten() for w in model.mjr.parameters()]))
    scores = metrics.score(model, dataset, samples=100)
    assert scores["majority"]["n_judged"] == 10 and not weights[0].equal(weights[1])
    assert not os.listdir() and "stage II 4/4" in capsys.readouterr().out
    copy, x = pickle.loads(pickle.dumps(model)).eval(), asking.request(dataset.layout, 7, 3, 2)
    assert copy.requires_grad_().sample(x).requires_grad
    assert family.preset("demo", "mnistcorr").dataset == "mnistcorr"


def test_a_pasted_script_trains_by_a_plain_call_and_by_its_command(quick_runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", cell := ModuleType("__main__"))
    exec(Path(vae.__file__).read_text("utf-8"), vars(cell))
    folder = cell.SCRIPT.main([*DEMO, "--steps1", "2", "--steps2", "2", "--samples", "100"])
    assert (folder / "results.json").exists()


def test_torchs_other_modes_are_refused_by_name(tiny_presets, digits):
    s = vae.preset("demo", "cmnist")
    model = vae.ProReGen(digits.layout, s)
    with torch.inference_mode(), pytest.raises(InputError, match="inference_mode"):
        vae.train(model, digits.train, s)
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(InputError, match="float32"):
            api.load("assets/pretrained/gan")
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_an_export_left_out_cannot_be_called():
    with pytest.raises(InputError, match="only what sampling needs"):
        api.load("assets/pretrained/gan").model.mjr.G(torch.zeros(1, 32), torch.zeros(1, 10))


def test_a_method_of_ones_own_goes_by_its_name_and_runs_only_when_it_is_named(
    tiny_presets, quick_runs, capsys
):
    source = Path(latent.__file__).read_text("utf-8").replace('= "latent"', '= "mine"')
    Path("idea.py").write_text(source, "utf-8")
    run(vae, "runs/theirs")
    mine = api.train("idea.py", stage1="runs/theirs", out="runs/mine")
    compare.main(["runs/theirs", "runs/mine"]), report.main([])
    assert (
        "mine VAE" in capsys.readouterr().out and "mine VAE" in Path("report/report.md").read_text()
    )
    with pytest.raises(InputError, match="'idea', which is no script.*--script"):
        api.load("runs/mine")
    explain.main(["runs/mine", "--script", "idea.py"])
    export.main(["runs/mine", "--script", "idea.py", "--out", "small"])
    small = api.load("small", script="idea.py")
    assert (small.sample(n=9).int() - mine.sample(n=9)).abs().max() <= 2


def test_a_copy_with_no_method_of_its_own_goes_by_its_file(quick_runs):
    Path("myvae.py").write_text(
        Path(vae.__file__).read_text("utf-8").replace("0.2)", "0.3)"), "utf-8"
    )
    mine = api.train("myvae.py", preset="demo", steps1=2, steps2=2, samples=100)
    assert compare.title(mine.results) == "myvae VAE"
    with pytest.raises(InputError, match="another script's"):
        vae.SCRIPT.main(["--sample", str(mine.folder)])


def test_a_set_of_ones_own_is_one_function_in_one_place(tiny_presets, hasty_oracle, monkeypatch):
    def upside_down(choice, data_dir, rng):
        usual = data.cmnist(choice, data_dir, rng)
        return replace(usual, train=replace(usual.train, images=usual.train.images.flip(2)))

    monkeypatch.setitem(data.BUILDERS, "upside_down", upside_down)
    folder = vae.SCRIPT.main([*DEMO, "--dataset", "upside_down"])
    assert folder.name.startswith("proregen-vae-upside_down-0.95")
    del data.BUILDERS["upside_down"]
    report.main([])
    assert "## upside_down" in Path("report/report.md").read_text()


def test_the_latent_residual_changes_the_backbones_image_only_where_gamma_is_not_0(digits):
    model = latent.Model(digits.layout, latent.preset("demo", "cmnist")).eval()
    model.m.copy_(torch.eye(10))
    torch.nn.init.normal_(model.res["into_G"].weight)
    torch.nn.init.zeros_(model.res["G"].last.weight), torch.nn.init.zeros_(model.res["G"].last.bias)
    x = asking.request(digits.layout, 7, None, 10)
    ours, backbone = (
        metrics.generate(net.sample, x, 0, "cpu").images for net in (model, model.mjr)
    )
    assert (ours == backbone).flatten(1).all(1).equal(x.x2 == 7)


def test_the_tutorials_cells_run_and_it_holds_their_outputs(tiny_presets, hasty_oracle, quick_runs):
    path, names = ROOT / "docs/tutorial.ipynb", {"__name__": "tutorial", "display": lambda *_: None}
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    for cell in cells:
        source = "".join(cell["source"]).replace("from proregen import", "import")
        exec(source.replace("from proregen.", "from "), names)
    pictures = [o for cell in cells for o in cell["outputs"] if "image/png" in o.get("data", ())]
    assert len(pictures) >= 8 and path.stat().st_size < 1e6
