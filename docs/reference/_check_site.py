"""Checks of the built site that Zensical does not make. `make docs` runs them after the build."""

import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build" / "site"
PUBLIC = [
    "purenet",
    *(f"purenet.{n}" for n in ("data", "data.augment", "losses", "kernels", "models", "text")),
]
FETCH = re.compile(r'<(?:script|img|iframe|link)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)"')


def fetches() -> Iterator[str]:
    for page in sorted(SITE.rglob("*.html")):
        for address in FETCH.findall(page.read_text()):
            yield f"{page.relative_to(SITE)} would fetch {address}; keep a copy under docs/"


def missing_names() -> Iterator[str]:
    pages = "".join(page.read_text() for page in SITE.glob("reference/*.html"))
    objects = griffe.load("purenet", search_paths=[ROOT]).modules_collection
    headings = re.findall(r'<h\d id="(purenet\.[\w.]+)"', pages)
    shown = {objects[path].canonical_path for path in headings}
    for module in PUBLIC:
        for name in importlib.import_module(module).__all__:
            if objects[f"{module}.{name}"].canonical_path not in (*shown, *PUBLIC):
                yield (
                    f"The API reference lacks {module}.{name}; give it a docstring, and show "
                    "its package on a page of docs/reference/"
                )


if __name__ == "__main__":
    sys.exit("\n".join([*fetches(), *missing_names()]) or 0)
