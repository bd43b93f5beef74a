"""A finished run is reused only if the code in memory is the code that trained it."""

import sys
from pathlib import Path
from types import ModuleType

import data
import metrics
import vae
from support import code_hash
from tools import scripts

import pytest
import torch

SOURCE = Path(vae.__file__).read_text("utf-8")


@pytest.fixture
def code_of(monkeypatch):
    def hashed(source):
        monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))
        exec(source, vars(module))
        return module.SCRIPT.code()

    return hashed


@pytest.mark.parametrize(
    "old, new, counts",
    [
        ("# Eq. 2", "# so", False),
        ("the whole method", "all", False),
        ("\n\n\n", "\n\n", False),
        ("import math\n", "import os\nimport math\n", False),
        ("F.leaky_relu", "F.elu", True),
        ("import Adam", "import AdamW as Adam", True),
        ("BOOST = 4", "BOOST = 4.5", True),
        ("bias=False", "bias=None", True),
        ("warm_up: int = 100", "warm_up: int = 10", True),
        ("steps1=1500", "steps1=15", True),
        ("hidden: int = 256", "hidden: int = 25", True),
    ],
)
def test_only_what_is_computed_counts(code_of, old, new, counts):
    assert old in SOURCE
    assert (code_of(SOURCE.replace(old, new)) != vae.SCRIPT.code()) == counts


@pytest.mark.parametrize(
    "owner, name, value, counts",
    [
        (vae, "elbo_terms", lambda *args: None, True),
        (vae.Head, "forward", lambda *args: None, True),
        (data, "SIGMA", 0.1, True),
        (metrics, "frechet_distance", lambda *args: None, False),  # the run is only scored again
    ],
)
def test_what_a_notebook_replaces_counts(monkeypatch, owner, name, value, counts):
    before = vae.SCRIPT.code()
    monkeypatch.setattr(owner, name, value)
    assert (vae.SCRIPT.code() != before) == counts


@pytest.mark.parametrize("use", ["from knobs import K\ndef f(): return K", "def f(): import knobs"])
def test_the_users_own_modules_count(monkeypatch, use):
    found = set()
    for value in 1, 2, torch.ones(2), torch.zeros(2):
        monkeypatch.setitem(sys.modules, "knobs", knobs := ModuleType("knobs"))
        knobs.K, names = value, {"__name__": "mine"}
        exec(use, names)
        found.add(code_hash.of(names["f"]))
    assert len(found) == 4


def test_a_file_that_is_edited_after_its_import_does_not_lend_its_name_to_the_old_code():
    Path("mine.py").write_text(SOURCE, "utf-8")
    imported = scripts.named("mine.py", {})
    Path("mine.py").write_text(SOURCE.replace("BOOST = 4", "BOOST = 5"), "utf-8")
    assert imported.code() == vae.SCRIPT.code() != scripts.named("mine.py", {}).code()


def test_another_model_with_the_same_training_is_another_run():
    class Model(vae.ProReGen):
        def sample(self, x):
            return -super().sample(x)

    assert metrics.Script(vae.preset, Model, vae.train).code() != vae.SCRIPT.code()
