"""The docs say what the rows and the code do."""

import importlib
import re

from tools import rows, tables

import pytest


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_every_table_of_scores_is_what_the_rows_give(page):
    text = page.read_text("utf-8")
    assert tables.MARKED.search(text)
    assert tables.written(text, rows.pool(rows.read(tables.ROWS))) == text, "run tools.tables"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in *tables.ROOT.glob("*.md"), *tables.ROOT.glob("docs/*.md"):
        for path, heading in re.findall(
            r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_map_from_equations_names_code_that_exists():
    text = (tables.ROOT / "docs/method.md").read_text("utf-8")
    found = re.findall(r"`(vae|gan|ddpm|data|baselines|beyond\.\w+)\.(?!py)([\w.]+)`", text)
    assert len(found) > 15
    for module, path in found:
        first, *members = path.split(".")
        thing = vars(importlib.import_module(module))[first]
        for member in members:
            thing = getattr(thing, member)
