"""The set-up, with shell scripts that stand in for Python and pip."""

import dataclasses
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from scripts.environment import ROOT, Plan, ensure, gates_plan

PLAN = Plan(installs=[["first"]], constraints="first==1")
# Its `venv` copies itself; its `pip` writes down its version and the last argument.
FAKE_PYTHON = """
packages="$(dirname "$0")/packages"
case "$1 $2" in
"-m venv") {venv} && mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
"-m pip") for last; do :; done
    {pip} && echo "$last" >> "$packages" && echo "{version} $last" >> "{log}" ;;
"-I -c") cat "$packages" ;;
*) echo "{words} $0" ;;
esac
"""


@pytest.fixture
def python(program, tmp_path):
    def add(version, folder="bin", venv="true", pip="true"):
        words, log = version.replace(".", " "), tmp_path / "log"
        body = FAKE_PYTHON.format(version=version, words=words, venv=venv, pip=pip, log=log)
        return program(f"{folder}/python{version.rpartition('.')[0]}", body)

    return add


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "environments" / "default"


@pytest.fixture
def set_up(tmp_path, folder):
    def run(plan=PLAN, wanted=""):
        """Returns what pip installed."""
        (tmp_path / "log").write_text("")
        ensure(folder, plan, wanted)
        return (tmp_path / "log").read_text().splitlines()

    return run


def test_the_newest_python_on_the_path_or_in_pyenv_is_used(python, program, set_up):
    python("3.9.1")
    python("3.12.4")
    python("3.13.0", folder="pyenv/versions/3.13.0/bin")
    program("bin/python3.14", "echo 'pyenv: command not found' >&2; exit 127")
    assert set_up() == ["3.13.0 first"]


def test_a_python_without_venv_or_wheels_is_passed_over(python, set_up):
    python("3.15.0", pip="false")
    python("3.14.0", venv="false")
    python("3.11.7")
    assert set_up() == ["3.11.7 first"]


def test_a_python_can_be_chosen_by_version_or_by_path(python, set_up):
    python("3.13.0")
    python("3.11.7")
    assert set_up(wanted="3.11") == ["3.11.7 first"]
    assert set_up(wanted=str(python("3.12.1", folder="elsewhere"))) == ["3.12.1 first"]


def test_with_no_usable_python_it_says_what_is_needed(python, set_up):
    python("3.10.13")
    with pytest.raises(SystemExit, match=r"no Python 3\.11 or newer"):
        set_up()
    python("3.12.1", venv="false")
    with pytest.raises(SystemExit, match="python3-venv"):
        set_up()


def test_a_ready_environment_gains_only_what_it_lacks(python, set_up):
    python("3.12.1")
    set_up()
    assert set_up(dataclasses.replace(PLAN, installs=[["first"], ["more"]])) == ["3.12.1 more"]
    assert set_up() == []


def test_changed_pins_make_a_new_environment(python, set_up):
    python("3.12.1")
    set_up()
    assert set_up(dataclasses.replace(PLAN, constraints="first==2")) == ["3.12.1 first"]


@pytest.mark.parametrize("damaged", ["finished.json", "bin/python", "bin/packages"])
def test_a_half_made_or_damaged_environment_heals(python, set_up, folder, damaged):
    python("3.12.1")
    set_up()
    (folder / damaged).write_text("")
    (folder / "debris").touch()
    assert set_up() == ["3.12.1 first"]
    assert not (folder / "debris").exists()


def test_the_gates_keep_every_pin_but_jaxs():
    pinned = set(re.findall(r"(?m)^([\w-]+)==", gates_plan("0.11.2").constraints))
    assert {"nvidia-cuda-nvcc", "optax"} <= pinned
    assert not [name for name in pinned if name.startswith("jax")]


@pytest.mark.parametrize("python_version", ["3.11.0", "3.12.0"])
def test_every_dependency_has_one_pin_that_fits_and_none_is_a_url(python_version):
    text = (ROOT / "constraints.txt").read_text()
    assert "://" not in text
    machine = {"python_full_version": python_version, "sys_platform": "linux"}
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    pins = [pin for pin in pins if not pin.marker or pin.marker.evaluate(machine)]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for needed in map(Requirement, group):
            (version,) = [s.version for p in pins if p.name == needed.name for s in p.specifier]
            assert version in needed.specifier, needed


def test_the_cuda12_extra_admits_no_cudnn_that_lacks_the_older_cards():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    [cudnn] = [needed for needed in map(Requirement, extras["cuda12"]) if "cudnn" in needed.name]
    assert list(cudnn.specifier.filter(["9.10.2.21", "9.11.0.98", "9.29.0.40"])) == ["9.10.2.21"]
