"""The examples in the manual run as written: each page's, in order, as one script."""

import re
import shlex
from pathlib import Path

import pytest

from docs import generate
from tests.processes import ROOT, finish, launch, script
from vecenv.config.files import read_toml

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG = ("fast.md", "customising.md", "games.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_runs_from_its_first_file_to_its_last_line():
    steps = re.findall(r"```(python|sh)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    (_, env), *rest = (step for step in steps if not step[1].startswith("pip install"))
    Path("catch.py").write_text(env)
    for language, text in rest:
        process = script(text) if language == "python" else launch("-m", *shlex.split(text))
        code, out, err = finish(process)
        assert code == 0, err
    assert Path("catch.gif").exists()
    assert int(re.fullmatch(r"caught (\d+) of 100\n", out)[1]) >= 90


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name in LONG), id=page.name)
        for page in PAGES
        if blocks(page, "python") and page != TUTORIAL
    ],
)
@pytest.mark.sampled(2)
def test_python_examples_run(page):
    examples = blocks(page, "python")
    # The README's examples are alternatives, so each must run by itself.
    for source in examples if page.name == "README.md" else ["\n".join(examples)]:
        code, _, err = finish(script(source))
        assert code == 0, err


def test_the_toml_example_is_a_valid_config():
    (text,) = blocks(ROOT / "docs/reference/files.md", "toml")
    Path("c.toml").write_text(text)
    assert read_toml("c.toml")["lstm_layers"] == 2


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        assert (file := page.parent / name if name else page).exists(), target
        assert not anchor or anchor in anchors(file), target


@pytest.mark.parametrize("name", generate.FILES)
def test_a_generated_file_is_current(name):
    """Generating also fails for a public class or method that has no docstring."""
    assert (ROOT / name).read_text() == generate.FILES[name](), "run docs/generate.py"
