"""The docs say what the rows and the code do."""

import importlib
import re

import pytest

from tools import rows, tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_every_table_of_scores_is_what_the_rows_give(page):
    text = page.read_text("utf-8")
    assert tables.MARKED.search(text)
    assert tables.written(text, rows.pool(rows.read(tables.ROWS))) == text, "run tools.tables"


def test_the_map_from_equations_names_code_that_exists():
    text = (tables.ROOT / "docs/method.md").read_text("utf-8")
    found = re.findall(r"`(vae|gan|ddpm|data|baselines|beyond\.\w+)\.(?!py)([\w.]+)`", text)
    assert len(found) > 15
    for module, path in found:
        first, *members = path.split(".")
        thing = vars(importlib.import_module(module))[first]  # and not by being forwarded
        for member in members:
            thing = getattr(thing, member)
