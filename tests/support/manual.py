"""Reads the manual's pages: their code blocks, links and anchors."""

import itertools
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

REPOSITORY_ROOT = Path(__file__).parents[2]
MANUAL_PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
_SKIP_MARKER_PATTERN = re.compile(r"<!-- not run: \S.* -->\s*")


class CodeBlock(NamedTuple):
    language: str
    text: str
    line: int  # of its opening fence
    has_skip_marker: bool  # the line above is `<!-- not run: the reason -->`
    is_after_code_block: bool  # it directly follows another code block


def _parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def extract_code_blocks(page):
    tokens = _parse_markdown(page)
    return [
        CodeBlock(
            token.info,
            token.content,
            token.map[0] + 1,
            has_skip_marker=bool(_SKIP_MARKER_PATTERN.fullmatch(previous.content)),
            is_after_code_block=previous.type == "fence",
        )
        for previous, token in itertools.pairwise(tokens)
        if token.type == "fence"
    ]


def extract_links(page):
    inline = (child for token in _parse_markdown(page) for child in token.children or [])
    return [target for token in inline if (target := token.attrGet("href") or token.attrGet("src"))]


def extract_anchors(page):
    """Return the headings' anchors, as GitHub generates them."""
    tokens = _parse_markdown(page)
    titles = (
        "".join(child.content for child in token.children)
        for previous, token in itertools.pairwise(tokens)
        if previous.type == "heading_open"
    )
    counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {
        f"{slug}-{index}" if index else slug
        for slug, count in counts.items()
        for index in range(count)
    }
