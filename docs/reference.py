"""A MkDocs hook that gives each public module and class a page of the API reference."""

import inspect
import logging
import pkgutil

import griffe
import yaml
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from tests.compatibility import interface

# commands.md covers nnc.cmd, and tensors.md the operators.
PUBLIC = {
    owner: sorted((name for name in names if not name.startswith("__")), key=str.lower)
    for owner, names in sorted(interface.PUBLIC.items())
    if owner != "nnc.cmd"
}
PAGES = {f"api/{owner}.md": owner for owner in PUBLIC}


class RuntimeNames(griffe.Extension):
    """Adds what reading the source misses: synonyms, bound methods and deferred docstrings."""

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        for owner in PUBLIC:
            holder, page = pkgutil.resolve_name(owner), pkg.modules_collection[owner]
            for name in _members(owner):
                value = getattr(holder, name)
                if not inspect.isroutine(value):
                    continue
                original = getattr(value, "__name__", name)
                if original != name and original in PUBLIC[owner]:
                    page.set_member(name, griffe.Alias(name, f"{owner}.{original}"))
                elif inspect.ismethod(value) and inspect.ismodule(holder):
                    method = page[value.__qualname__]
                    bound = griffe.Parameters(*list(method.parameters)[1:])
                    function = griffe.Function(name, parameters=bound, docstring=method.docstring)
                    page.set_member(name, function)
                elif not (entry := page[name]).docstring:
                    entry.docstring = griffe.Docstring(inspect.getdoc(value) or "", parent=entry)


def on_config(config: MkDocsConfig) -> None:
    config.nav.insert(-1, {"API": [{owner: uri} for uri, owner in PAGES.items()]})


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for uri, owner in PAGES.items():
        options = {"members": _members(owner), "heading_level": 1}
        options["merge_init_into_class"] = pkgutil.resolve_name(owner) not in interface.GIVEN
        block = yaml.safe_dump({"options": options}, default_flow_style=True, width=float("inf"))
        files.append(File.generated(config, uri, content=f"::: {owner}\n    {block}"))
    return files


def on_page_content(html: str, page: Page, **_: object) -> None:
    """mkdocstrings would silently leave out a name that it cannot find."""
    if owner := PAGES.get(page.file.src_uri):
        for name in _members(owner):
            if f'id="{owner}.{name}"' not in html:
                logging.getLogger("mkdocs").warning(f"The API reference lacks {owner}.{name}.")


def _members(owner: str) -> list[str]:
    """The names that have no page of their own."""
    return [name for name in PUBLIC[owner] if f"{owner}.{name}" not in {*PUBLIC, "nnc.cmd"}]
