"""The manual's links lead somewhere, its generated pages are current, and its messages are the product's."""

import ast
import functools
import re
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from docs import generate
from tests.support.manual import DOCS, PAGES

ROOT = DOCS.parent


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    found = []
    for before, token in pairwise(tokens(page)):
        if before.type == "heading_open":
            text = "".join(child.content for child in token.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return found


def broken_links(page):
    for child in (child for token in tokens(page) for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if link and not (parts := urlsplit(link)).scheme:
            target = page.parent / parts.path if parts.path else page
            if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_exists(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# `A` b's\n\n| [1](#a-bs) | [2](a.md#c) |\n| - | - |\n\n![3](gone.png) `[4](code)`\n")
    assert list(broken_links(page)) == ["a.md#c", "gone.png"]


def test_the_manual_is_short_enough_to_finish():
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= 26_000


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generate.files().items() if path.read_text("utf-8") != text]
    assert stale == [], "run `make docs`"


def test_the_settings_page_has_every_variable_that_the_source_names():
    folders = ("trtbuild", "api", "plugins", "client/trtbuild_client")
    source = "".join(file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py"))
    listed = re.findall(r"(?m)^- `(\w+)`", generate.settings())
    assert set(re.findall(r"TRTBUILD_([A-Z_]+)", source)) - set(listed) == set()


def strings(source):
    """Each literal, with … for what an f-string fills in."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_troubleshooting_quotes_real_messages():
    quoted = re.findall(r"(?m)^\| `(.+?)` \|", (DOCS / "troubleshooting.md").read_text())
    assert len(quoted) > 8
    sources = [file.read_text() for folder in ("trtbuild", "api") for file in (ROOT / folder).rglob("*.py")]

    def is_real(message):
        words = re.findall(r"\w+", message)
        likely = (source for source in sources if all(word in source for word in words))  # parsing is slow
        return any(message in text for source in likely for text in strings(source))

    assert [message for message in quoted if not is_real(message)] == []
