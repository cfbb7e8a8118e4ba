"""The section that shows the manifest. It goes by no list of fields, so it shows any version's."""

import json
from typing import Any
from xml.etree.ElementTree import Element

from purenet.report._markup import Content, folded, table, tag

_MOST_OPEN_ROWS = 8


def manifest_section(manifest: dict[str, Any]) -> Element:
    parts = [tag("h2", "Manifest")]
    manifest = {name: value for name, value in manifest.items() if name != "probes"}  # Mere digits.
    for name, value in manifest.items():
        if _is_nested(value):
            parts += [tag("h3", name), tag("div", _shown(value))]
    if rest := {name: value for name, value in manifest.items() if not _is_nested(value)}:
        parts += [tag("h3", "other"), tag("div", _shown(rest))]
    return tag("section", *parts, id="manifest")


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def _shown(value: Any) -> Content:
    if value and isinstance(value, dict):
        pairs = ((tag("dt", name), tag("dd", _shown(part))) for name, part in value.items())
        return tag("dl", *(element for pair in pairs for element in pair))
    if value and isinstance(value, list) and all(isinstance(row, dict) for row in value):
        header = list(dict.fromkeys(name for row in value for name in row))
        rows = table(header, ([_shown(row.get(name, "")) for name in header] for row in value))
        return rows if len(value) <= _MOST_OPEN_ROWS else folded(f"{len(value):,} rows", rows)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
