"""MkDocs hooks that let one link serve both the repository and the site.

The README becomes the home page, and any other linked file from outside docs/ gets a page.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")

_sources: dict[str, Path] = {}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _sources.clear()
    _sources.update({f.src_uri: DOCS / f.src_uri for f in files.documentation_pages()})
    waiting = [ROOT / "README.md", *_sources.values()]
    for path in waiting:  # It grows, since an added page may link to further files.
        text = path.read_text("utf-8")
        if path.suffix == ".md":
            linked = {(path.parent / link).resolve() for link in LINK.findall(text)}
            waiting += sorted(p for p in linked - {*waiting} if p.is_file() and _is_outside(p))
        else:
            language = "python" if path.suffix == ".py" else "sh"
            text = f"# `{path.relative_to(ROOT)}`\n\n````{language}\n{text}````\n"
        if _is_outside(path):
            _sources[_address(path)] = path
            files.append(File.generated(config, _address(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source = _sources[page.file.src_uri]

    def on_site(link: re.Match[str]) -> str:
        target = _address((source.parent / link[0]).resolve())
        return Path(os.path.relpath(target, Path(page.file.src_uri).parent)).as_posix()

    return LINK.sub(on_site, markdown) if source.suffix == ".md" else markdown


def _is_outside(path: Path) -> bool:
    return not path.is_relative_to(DOCS)


def _address(path: Path) -> str:
    """Where a file of the repository lies in the site's sources."""
    if path == ROOT / "README.md":
        return "index.md"
    if _is_outside(path):
        return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"
    return path.relative_to(DOCS).as_posix()
