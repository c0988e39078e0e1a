import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


PAGES = {
    str(path.relative_to(ROOT)): blocks
    for path in PATHS
    if (blocks := re.findall(r"```python\n(.*?)```", read(path), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_as_pasted(page):
    if page == "docs/transformers.md":
        pytest.importorskip("transformers", minversion="5.27")
    exec("\n".join(PAGES[page]), {})


def test_the_main_pages_have_examples():
    names = ("masks", "attention", "context-parallel", "paged", "mla", "sparse", "collectives")
    assert {"README.md", *(f"docs/{name}.md" for name in names)} <= set(PAGES)


def test_the_api_reference_is_current():
    pytest.importorskip("transformers")
    assert runpy.run_path(str(ROOT / "docs/write_api.py"))["page"]() == read(ROOT / "docs/api.md")


def anchors(path):
    titles = re.findall(r"^#+ (.*)", read(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *link) for page in PATHS for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", read(page))]
    assert len(links) > 30
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"
