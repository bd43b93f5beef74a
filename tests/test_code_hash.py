"""Which changes to the code make a run out of date, and which do not."""

import ast
from pathlib import Path

import baselines
import data
import ddpm
import gan
from support import code_hash
from tools.wheel import as_a_package

import pytest


def is_a_change(module, old, new):
    assert old in (source := Path(module.__file__).read_text("utf-8"))
    return code_hash.of_source(source) != code_hash.of_source(source.replace(old, new))


@pytest.mark.parametrize(
    "module, old, new",
    [
        (gan, "# Eq. 2", "# so"),
        (gan, "the whole method", "all"),
        (gan, "\n\n\n", "\n\n"),
        (gan, "import math\n", "import os\nimport math\n"),
        (ddpm, "Give a multiple of 8", "Use {8} or {2 * 8}"),
        (data, "A model can only guess", "It is left to chance"),
        (data, "held out", "unseen"),
    ],
)
def test_words_and_layout_do_not_count(module, old, new):
    assert not is_a_change(module, old, new)


@pytest.mark.parametrize(
    "module, old, new",
    [
        (gan, "softplus", "relu"),
        (gan, "import Adam", "import AdamW as Adam"),
        (gan, "BOOST = 4", "BOOST = 4.5"),
        (ddpm, "bias=False", "bias=None"),
        (data, "SIGMA * ", ""),
    ],
)
def test_what_is_computed_counts(module, old, new):
    assert is_a_change(module, old, new)


def test_a_list_of_words_is_no_message():
    assert len({code_hash.of_source(f'names = "a {last}".split()') for last in "bc"}) == 2


def test_the_hash_is_the_same_on_every_python_and_once_installed():
    source = "import data\ndef f(x: int, *, y=1) -> None:\n    return data.g(x[1:], f'{y}')\n"
    assert code_hash.of_source(source) == code_hash.of_source(as_a_package(source)) == "74b1a3"
    (function,) = ast.parse("def f(): pass").body
    before, function._fields = code_hash.outline(function), (*function._fields, "of_a_later_python")
    function.of_a_later_python = []
    assert code_hash.outline(function) == before


def test_the_chvae_depends_on_the_gans_script_too():
    assert gan in baselines.script("chvae", None).uses
