"""The manual's code is code that the tests run, and its links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def unindented(code):
    return "".join(f"\n{line.strip()}" for line in code.splitlines() if line.strip()) + "\n"


@pytest.fixture(scope="module")
def tested_code():
    files = [
        path for name in ("tests", "examples", "scenarios") for path in (ROOT / name).rglob("*")
    ]
    return [unindented(f.read_text()) for f in files if f.suffix in {".cpp", ".hpp", ".py"}]


@each_page
def test_examples_are_excerpts_of_tested_code(page, tested_code):
    for block in re.findall(r"```(?:cpp|python)\n(.*?)```", page.read_text(), re.S):
        assert any(unindented(block) in code for code in tested_code), textwrap.dedent(block)


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for link in re.findall(r"\]\((?!https:)([^)#]+)", prose):
        assert (page.parent / link).exists(), link


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []
