"""A MkDocs hook that brings in the files outside docs/ which the manual links to.

Pages are written for a git host, where a link may lead anywhere in the checkout. In the site, such
a file becomes a page, and each link to it is rewritten.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
# The path of a relative link. Code comes first in the pattern, so that nothing in it matches.
LINK = re.compile(r"(?s)```.*?```|`[^`]*`|(?<=\]\()(?P<path>[\w./-]+)(?=[#)])")

# The file in the checkout that each page shows.
_sources: dict[str, Path] = {}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _sources.clear()
    pending = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    while pending:
        source = pending.pop()
        uri = _uri(source)
        # MkDocs itself reports a link to a missing file.
        if uri in _sources or not source.is_file():
            continue
        _sources[uri] = source
        if source.suffix == ".md":
            links = LINK.finditer(source.read_text("utf-8"))
            pending += [(source.parent / link["path"]).resolve() for link in links if link["path"]]
        if not source.is_relative_to(ROOT / "docs"):
            files.append(_page(source, config))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source = _sources.get(page.file.src_uri)
    if source is None or source.suffix != ".md":
        return markdown

    def rewrite(link: re.Match[str]) -> str:
        if not link["path"]:
            # A git host needs a bar in a table's code escaped, and MkDocs would show the escape.
            return link[0].replace(r"\|", "|")
        target = _uri((source.parent / link["path"]).resolve())
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return LINK.sub(rewrite, markdown)


def _uri(source: Path) -> str:
    path = source.relative_to(ROOT).as_posix()
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return path.replace("README.md", "index.md") if source.suffix == ".md" else f"{path}.md"


def _page(source: Path, config: MkDocsConfig) -> File:
    text = source.read_text("utf-8")
    if source.suffix == ".md":
        return File.generated(config, _uri(source), content=text)
    listing = f"# `{source.relative_to(ROOT)}`\n\n````{source.suffix[1:]}\n{text}````\n"
    listing = f"---\nsearch: {{exclude: true}}\n---\n{listing}"
    unlisted = InclusionLevel.NOT_IN_NAV
    return File.generated(config, _uri(source), content=listing, inclusion=unlisted)
