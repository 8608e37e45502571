"""The manual's links lead somewhere, and its overview names every package."""

import re

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "specs/README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def is_there(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text())
    assert [link for link in links if not is_there(*link)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_names_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = {init.parent.name for init in ROOT.glob("fenceproof/*/**/__init__.py")}
    assert sorted(name for name in packages if f"{name}/`" not in page) == []
