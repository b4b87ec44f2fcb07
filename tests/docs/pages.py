"""The README and the pages under docs/, as their code, links and anchors."""

import functools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from gemmgen.language.fields import FIELDS, find_field

ROOT = Path(__file__).resolve().parents[2]
INLINE = "inline"  # the language of a span of code within a line


@dataclass(frozen=True)
class Snippet:
    language: str
    text: str
    place: str
    output: str = ""  # the `text` block that follows with nothing between

    @property
    def shows_error(self):
        return self.output.startswith("error:")

    @property
    def file_name(self):
        """A block is a whole file if its first line is a comment that holds only the file's name."""
        named = re.match(r"(?:#|/\*) (\w+\.(?:yaml|c))(?: \*/)?\n", self.text)
        return named and named[1]


@dataclass(frozen=True)
class Page:
    path: Path
    snippets: list[Snippet]
    links: list[str]
    anchors: list[str]

    def code(self, *languages):
        return [snippet for snippet in self.snippets if snippet.language in languages]

    def save_files(self, folder):
        for snippet in self.snippets:
            if snippet.file_name:
                (folder / snippet.file_name).write_text(snippet.text, encoding="utf-8")


@functools.cache
def read_page(path):
    page, headings = Page(path, [], [], []), Counter()
    tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        place = f"{path.name}:{token.map[0] + 1}" if token.map else path.name
        if token.type in ("fence", "code_block"):
            output = after.content if after and after.info.strip() == "text" else ""
            page.snippets.append(Snippet(token.info.strip(), token.content, place, output))
        for child in token.children or ():
            if child.type == "code_inline":
                page.snippets.append(Snippet(INLINE, child.content, place))
            elif child.type in ("link_open", "image"):
                page.links.append(child.attrs.get("href", child.attrs.get("src")))
        if before and before.type == "heading_open":
            # As GitHub names them, a repeated heading included.
            title = "".join(child.content for child in token.children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            page.anchors.append(f"{anchor}-{headings[anchor]}" if headings[anchor] else anchor)
            headings[anchor] += 1
    return page


PAGES = [read_page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]


def each_page(*languages):
    """Parametrizes a test by the pages, or by those with code in any of these languages."""
    pages = [page for page in PAGES if not languages or page.code(*languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.path.name)


def each_snippet(*languages):
    snippets = [snippet for page in PAGES for snippet in page.code(*languages)]
    return pytest.mark.parametrize("snippet", snippets, ids=lambda snippet: snippet.place)


def page_of(snippet):
    return next(page for page in PAGES if snippet in page.snippets)


def whole_schedule(snippet):
    """A YAML block, with the one required field if it is a fragment."""
    typed = FIELDS["dtype"] in map(find_field, yaml.safe_load(snippet.text))
    return snippet.text if typed else f"{snippet.text}dtype: bf16\n"
