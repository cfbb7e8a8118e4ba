"""Who may import whom, as docs/architecture.md lists it."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {path.relative_to(ROOT).as_posix() for path in (ROOT / "purenet").rglob("*.py")}
MAY_IMPORT = {
    "core": set(),
    "kernels": set(),
    "layers": {"kernels"},
    "losses": set(),
    "data": set(),
    "runs": {"kernels"},
    "report": {"data", "runs"},
    "train": {"layers", "kernels", "losses", "data", "runs", "report"},
    "inspection": {"layers", "kernels", "train"},
    "interop": {"layers", "kernels"},
    "models": {"layers", "kernels", "losses", "data", "interop"},
    "program": {"kernels", "layers", "data", "runs", "report", "train"},
}


@functools.cache
def imports_in(path):
    nodes = ast.walk(ast.parse(path.read_bytes()))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def imports_under(folder):
    """(file, the parts of a dotted name) for each import, those inside functions too."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        file = path.relative_to(ROOT).as_posix()
        for node in imports_in(path):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((file, (module + alias.name).split(".")) for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_the_parts_below_it(part):
    shared = {"core", "text", "__version__"}
    allowed = {part, *shared, *MAY_IMPORT[part]}
    for file, name in imports_under(f"purenet/{part}"):
        assert name[0] not in ("experiments", "benchmarks"), file
        assert name[0] != "purenet" or (len(name) > 1 and name[1] in allowed), file


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_no_private_name_of_another(part):
    for file, name in imports_under(f"purenet/{part}"):
        if name[0] == "purenet" and name[1] not in (part, "__version__"):
            assert not any(piece.startswith("_") for piece in name), file


def test_no_files_import_each_other_in_a_circle():
    imported = {}
    for file, name in imports_under("purenet"):
        if name[0] == "purenet" and name[-1] != "__version__":  # It needs no other file.
            stems = "/".join(name), "/".join(name[:-1])
            files = (stem + end for stem in stems for end in (".py", "/__init__.py"))
            imported.setdefault(file, []).append(next(f for f in files if f in SOURCES))
    try:
        graphlib.TopologicalSorter(imported).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_the_experiments_import_no_private_name_of_purenet():
    for file, name in imports_under("experiments"):
        assert name[0] != "purenet" or not any(part.startswith("_") for part in name), file


def test_one_file_alone_imports_private_jax_modules():
    files = {file for file, name in imports_under("purenet") if name[:2] == ["jax", "_src"]}
    assert files == {"purenet/kernels/mosaic/interpreter.py"}


def test_nothing_uses_what_jax_has_marked_for_deletion():
    marked = re.compile(r"\b(axis_)?primitive_batchers\b|jaxpr\.jaxpr\b|\bSingleDeviceSharding\b")
    assert not [file for file in SOURCES if marked.search((ROOT / file).read_text("utf-8"))]
