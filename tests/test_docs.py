"""The README and every page under docs/: their examples run, and their links lead somewhere."""

import contextlib
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import purenet as pn

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md")),
]
QUICK = ["README.md"]
JOBS = [
    "gradient clipping",
    "gradient accumulation",
    "gradient checkpointing",
    "ema of",
    "mixed precision",
    "learning rate schedule",
    "weight decay",
    "early stopping",
    "checkpoints",
    "freezing",
    "fine-tune",
    "multi-gpu",
]
BLOCK = re.compile(
    r"^(?P<excuse><!-- not run: .+ -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)


def program(text):
    """The Python blocks, each on its own lines, so that a traceback shows the page."""
    lines = [""] * len(text.splitlines())
    for block in BLOCK.finditer(text):
        if block["language"] in ("python", "py") and not block["excuse"]:
            for number, line in enumerate(
                block["code"].splitlines(), text.count("\n", 0, block.start("code"))
            ):
                lines[number] = line.removeprefix(block["indent"])
    return "\n".join(lines)


def anchors(page):
    """As GitHub makes them. The site's build checks its own."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    broken = []
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")(?!https?:)([^)"\s]+)', prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """An empty working folder and no network, with the bundled sample standing in for MNIST."""
    folder, sample = tmp_path / "data" / "mnist", pn.data.mnist_sample()
    folder.mkdir(parents=True)
    for split, (images, labels) in {"train": sample.train, "t10k": sample.test}.items():
        for kind, values in {"images": (images[..., 0] * 255).round(), "labels": labels}.items():
            header = bytes([0, 0, 8, values.ndim]) + b"".join(n.to_bytes(4) for n in values.shape)
            file = folder / f"{split}-{kind}-idx{values.ndim}-ubyte"
            file.write_bytes(header + values.astype("uint8").tobytes())
    monkeypatch.setenv("PURENET_DATA", str(folder.parent))
    monkeypatch.setenv("PURENET_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield
    sys.modules.pop("purenet_exported", None)  # An example imports it from an exported model.


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in PAGES
        if name in QUICK or program((ROOT / name).read_text()).strip()
    ],
)
@pytest.mark.usefixtures("new_machine")
def test_the_examples_of_a_page_run(name, monkeypatch):
    source = program((ROOT / name).read_text())
    assert source.strip()
    if 'pn.models.load("' in source and name not in QUICK:
        monkeypatch.delenv("PURENET_OFFLINE")
    exec(compile(source, ROOT / name, "exec"), {})


@pytest.mark.slow
@pytest.mark.usefixtures("new_machine")
def test_the_recipes_tracker_gets_every_step_once(monkeypatch):
    sent, page = [], {}
    tracker = SimpleNamespace(
        start_run=contextlib.nullcontext,
        log_metrics=lambda values, step: sent.append((step, values["gradient_norm"])),
    )
    monkeypatch.setitem(sys.modules, "mlflow", tracker)
    text = (ROOT / "docs/how-to/recipe.md").read_text()
    exec(program(text.replace("<!-- not run: needs MLflow -->", "")), page)
    assert sent == list(enumerate(page["result"].step_values["gradient_norm"]))


@pytest.mark.parametrize("name", PAGES)
def test_the_links_of_a_page_lead_somewhere(name):
    assert broken_links(ROOT / name) == []


def test_every_page_is_in_the_sites_menu_and_on_its_first_page():
    pages = {name.removeprefix("docs/") for name in PAGES[2:]}
    assert set(re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())) == pages
    linked = re.findall(r"\]\(([\w/-]+\.md)", (ROOT / "docs/index.md").read_text())
    assert {"index.md", *linked} == pages


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_source_files_that_a_page_names_exist(name):
    named = re.findall(r"`([\w/]+/\w+\.(?:py|json))`", (ROOT / "docs" / name).read_text())
    assert named
    assert [n for n in named if not ((ROOT / n).exists() or (ROOT / "purenet" / n).exists())] == []


def test_only_python_blocks_without_an_excuse_are_run():
    text = (
        "```sh\nmake\n```\n```python\na = 1\n```\n"
        "<!-- not run: needs PyTorch -->\n```python\nimport torch\n```\n"
        "1. A step:\n   ```python\n   b = 2\n   ```\n"
    )
    lines = dict(enumerate(program(text).splitlines(), 1))
    assert {number: line for number, line in lines.items() if line} == {5: "a = 1", 13: "b = 2"}


def test_missing_files_and_anchors_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n```python\n# comment\nf[0](x)\n```\n"
        '[a](#a-title) [b](page.md#comment) [c](#lost) ![d](lost.png) <img src="lost.svg">'
    )
    assert broken_links(page) == ["page.md#comment", "#lost", "lost.png", "lost.svg"]


@pytest.mark.parametrize("phrase", JOBS)
def test_a_job_that_people_search_for_has_a_heading_with_an_example(phrase):
    sections = [
        section
        for name in PAGES[2:]
        for section in re.split(r"(?m)^##+ ", (ROOT / name).read_text())
        if phrase in section.partition("\n")[0].lower()
    ]
    assert any(program(section).strip() for section in sections)
