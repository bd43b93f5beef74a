"""proregen.train and proregen.load. tests/test_install.py tries them from a wheel."""

import pickle

from support.errors import InputError
from tools import api

import pytest
import torch
from helpers import load, table, write
from torch.utils.data import TensorDataset

FOLDER = {"dataset": "set", "attributes": ("shape", "ground"), "preset": "demo"}


@pytest.mark.parametrize(
    "script, more", [("vae", {"lr_res": 1e-3}), ("edit", {}), ("baselines", {"method": "naive"})]
)
def test_a_run_is_trained_sampled_and_balanced(tiny_presets, hasty_oracle, script, more):
    write(), table()
    state = torch.get_rng_state()
    run = api.train(script, **FOLDER, **more, skip_unreadable=True, swap=False, set={"seed": 1})
    images, balanced = run.sample(x1="a", x2="v", n=3), run.balanced()
    assert images.shape == (3, 3, 32, 32) and images.dtype == torch.uint8
    assert torch.equal(images, pickle.loads(pickle.dumps(run)).sample("a", "v", 3))
    assert run.results["settings"]["seed"] == 1 and "pytest" not in run.results["command"]
    _, x1, x2 = balanced[:]
    assert (2 * x1 + x2).bincount().tolist() == [12] * 4
    assert torch.equal(balanced[:32][0], run.dataset.train.images)
    if script == "edit":
        photos = torch.full((2, 3, 50, 70), 99, dtype=torch.uint8)
        assert run.edit(photos, x1="a", x2="v").shape == photos.shape
    else:
        with pytest.raises(InputError, match="cannot edit"):
            run.edit(images, x1="a", x2="v")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        ("gan", {"corr": 99}, "not a share"),
        ("gan", {"colour": 1}, "no setting colour"),
        ("vae", {"lr_g": 1}, "no setting lr_g. Choose from"),
        ("baselines", {}, "give --method"),
        ("flow", {}, "no script 'flow'"),
    ],
)
def test_it_raises_where_a_script_would_exit(script, flags, cause):
    with pytest.raises(InputError, match=cause):
        api.train(script, **flags)


def test_images_in_memory_are_a_dataset_in_any_of_their_usual_forms(tiny_presets, hasty_oracle):
    write(), table()
    images, x1, x2 = (columns := load().train).images, columns.x1, columns.x2
    forms = TensorDataset(images, x1, x2), (images / 255, x1.numpy(), x2.tolist())
    first, second = (api.train("gan", dataset=form, preset="demo") for form in forms)
    whole = first.dataset.train.join(first.dataset.held_out)
    assert first.folder == second.folder and whole.images.unique(dim=0).equal(images.unique(dim=0))
    with pytest.raises(InputError, match="from 0 to 1"):
        api.train("gan", dataset=(images / 127.5 - 1, x1, x2))
