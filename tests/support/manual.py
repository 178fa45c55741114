"""The manual's examples, so that they run as tests."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]


def examples(page, heading, language="python"):
    """The code blocks under one heading of a page in docs/."""
    section = re.split(r"(?m)^##+ ", (DOCS / page).read_text().partition(f"# {heading}\n")[2])[0]
    blocks = re.findall(rf"(?ms)^```{language}\n(.*?)^```", section)
    assert blocks, f"{page} has no {language} example under {heading!r}"
    return blocks
