"""MkDocs hooks: one page from outside docs/, and checks that fail the build."""

import logging
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
PUBLIC = [
    "purenet",
    *(f"purenet.{n}" for n in ("data", "data.augment", "losses", "kernels", "text")),
]
NOTICE = "purenet/data/sample/NOTICE.md"
log = logging.getLogger("mkdocs.hooks")  # A strict build fails on its warnings.


def on_files(files: Files, config: Any) -> None:
    content, unlisted = (ROOT / NOTICE).read_text(), InclusionLevel.NOT_IN_NAV
    files.append(File.generated(config, "notice.md", content=content, inclusion=unlisted))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace(f"](../{NOTICE})", "](notice.md)")


def on_post_page(output: str, page: Any, **_: Any) -> None:
    pattern = r'<(?:script|img|iframe|link)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)"'
    for address in re.findall(pattern, output):
        log.warning(f"{page.file.src_uri} would fetch {address}; keep a copy under docs/")


def on_post_build(config: Any) -> None:
    pages = "".join(page.read_text() for page in Path(config.site_dir).glob("reference/*.html"))
    package = griffe.load("purenet", search_paths=[ROOT])
    objects = package.modules_collection
    headings = re.findall(r'<h\d id="(purenet\.[\w.]+)"', pages)
    shown = {objects[path].canonical_path for path in headings}
    for module in PUBLIC:
        for name in objects[module].exports:
            member = objects[f"{module}.{name}"]
            if member.canonical_path not in (*shown, *PUBLIC):
                log.warning(
                    f"The API reference lacks {module}.{name}; give it a docstring, and list it "
                    "in the __all__ of a module that a page of docs/reference/ shows"
                )
