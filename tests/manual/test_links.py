"""Every link of the manual leads to a file and a heading that exist. Other sites are not visited."""

import re
from itertools import pairwise

import pytest
from manual_pages import PAGES, ROOT, tokens

LINKING = [*PAGES, *ROOT.glob("hardware/**/*.md"), *ROOT.glob("scenarios/**/*.md")]


def links(page):
    spans = [span for token in tokens(page.read_text(encoding="utf-8")) for span in token.children or ()]
    found = [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]
    return [link for link in found if not link.startswith("https://")]


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page.read_text(encoding="utf-8"))
    headings = [words.content for opening, words in pairwise(parsed) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", LINKING, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/\S+)\) \|", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert sorted(ROOT / link for link in listed) == PAGES[1:]


def test_the_readme_gives_the_error_of_serving_that_the_serving_page_does():
    error = re.search(r"\| Serving throughput, median \| (\S+) \|", PAGES[0].read_text(encoding="utf-8"))[1]
    serving = (ROOT / "docs/inference.md").read_text(encoding="utf-8")
    assert re.search(r"\| Serving, overall \| \d+ \| \S+ \| (\S+) ", serving)[1] == error  # runs, mean, median


def test_the_architecture_names_modules_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`([\w/*]+\.py)`", text)
    assert named and [name for name in named if not any([*ROOT.glob(name), *ROOT.glob(f"planner/**/{name}")])] == []
