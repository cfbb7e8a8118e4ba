"""What Griffe, which reads the source without importing it, cannot work out by itself."""

import collections
import logging
import re
import textwrap
from typing import Any

import griffe


class _Fail(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


# Even a strict build of Zensical only prints mkdocstrings' warnings, as of a malformed docstring.
logging.getLogger("mkdocs.plugins").addHandler(_Fail(logging.WARNING))


def _markdown(paragraph: str) -> str:
    # Ruff takes the indent from an example that is all that follows the first line.
    if re.match(r"pn\.[\w.]+\(|print\(|\w[\w, ]* = \S+\(", paragraph):
        return textwrap.indent(paragraph, "    ")
    if paragraph.startswith(" "):
        return paragraph
    # The stars of shapes are no emphasis, and each line of shapes stays a line.
    paragraph = re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", paragraph)
    return re.sub(r"\n(?=[a-z_]+: \()", "  \n", paragraph)


class PurenetSource(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(_markdown, obj.docstring.value.split("\n\n")))

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        _export_public_names(pkg)
        _give_layers_signatures(pkg)


def _export_public_names(package: griffe.Module) -> None:
    """Lets a private package's page show just the names that `purenet` takes from it."""
    names = collections.defaultdict(list)
    for name, path in package.imports.items():
        names[path.rpartition(".")[0]].append(name)
    for module in package.modules.values():
        if not module.is_alias and module.exports is None and module.path in names:
            module.exports = names[module.path]


def _give_layers_signatures(package: griffe.Module) -> None:
    """`Layer` makes each subclass a dataclass as it runs."""
    base = package["layers.Layer"].final_target
    for module in package["layers"].modules.values():
        if module.is_alias:
            continue
        for member in module.members.values():
            if not member.is_alias and member.is_class and base in member.mro():
                member.decorators = list(base.decorators)
