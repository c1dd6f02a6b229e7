"""Every link in the manual leads somewhere, and so does every mention of a page in the sources."""

import os
import re

import pytest
from harness import BUILD, ROOT
from installing import call
from promises import frozen

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FOLDERS = "bench", "cmake", "examples", "include", "python", "rules", "scripts", "src", "tests"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings. It numbers repeated ones, to which nothing should link."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {name for name in names if names.count(name) == 1}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]*)\)", prose(page)) if "://" not in link]


def resolves(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_resolve():
    found = [(page, link) for page in PAGES for link in links(page)]
    assert found
    assert [f"{page.name}: {link}" for page, link in found if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {os.path.relpath(page, ROOT) for page in others} - set(links(readme)) == set()


def test_the_pages_that_sources_name_exist():
    sources = [ROOT / "Makefile", ROOT / "CMakeLists.txt", ROOT / "pyproject.toml"]
    sources += [path for name in SOURCE_FOLDERS for path in (ROOT / name).rglob("*")]
    found = [
        (path, link.decode())
        for path in sources
        if path.is_file() and path.suffix not in (".pyc", ".log") and "corpus" not in path.parts
        for link in re.findall(rb"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_bytes())
    ]
    assert found
    assert [f"{path}: {link}" for path, link in found if not resolves(link, PAGES[0])] == []


def test_every_event_is_described():
    page = (ROOT / "docs/reference/formats.md").read_text()
    events = {line.partition(":")[0].rstrip("?") for line in frozen("events")} - {"kind", "strategy"}
    assert events and events - set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set()


def test_the_c_example_prints_what_its_page_says(tmp_path):
    if "KEEL_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("a library with a sanitizer needs a program with it")
    page = (ROOT / "docs/c.md").read_text()
    (tmp_path / "sum.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "build").symlink_to(BUILD)
    commands = re.search(r"```\n(cc sum.c .*?)```", page, re.DOTALL)[1]
    line = re.search(r"Each rank prints `(.*?)`", page)[1]
    assert call("sh", "-ec", commands, cwd=tmp_path).stdout == f"{line}\n" * 4
