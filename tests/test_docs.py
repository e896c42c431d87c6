"""The examples in the manual run as written: each page's, in order, as one script."""

import re
from pathlib import Path

import pytest

from docs import generate
from tests.processes import ROOT, finish, script
from vecenv.config.settings import read_toml

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page):
    code, _, err = finish(script("\n".join(blocks(page, "python"))))
    assert code == 0, err


def test_the_toml_example_is_a_valid_config():
    (text,) = blocks(ROOT / "docs/files.md", "toml")
    Path("c.toml").write_text(text)
    assert read_toml("c.toml")["lstm_layers"] == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", generate.PAGES)
def test_a_generated_page_is_current(page):
    """Generating also fails for a public class or method that has no docstring."""
    assert (ROOT / "docs" / page).read_text() == generate.PAGES[page](), "run docs/generate.py"
