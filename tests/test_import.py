import json
import subprocess
import sys
from pathlib import Path

import pytest

import purenet as pn

PROGRAM = """
import json, os, sys
import jax, optax

options, environment, modules = dict(jax.config.values), dict(os.environ), set(sys.modules)
import purenet

at_first = [name for name in sys.modules if name.startswith("purenet.")]
with jax.checking_leaks():  # A name may first be used inside a trace.
    jax.eval_shape(lambda: [getattr(purenet, name) for name in purenet.__all__] and None)

report = {
    "at_first": at_first,
    "options": [name for name, value in options.items() if jax.config.values[name] != value],
    "environment": dict(os.environ) != environment,
    "packages": sorted({name.split(".")[0] for name in set(sys.modules) - modules}),
}
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a device has started.
report["devices"] = len(jax.devices("cpu"))
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_import_loads_no_package_but_jax_numpy_and_optax(report):
    others = set(report["packages"]) - sys.stdlib_module_names - {"jax", "jaxlib", "numpy", "optax"}
    assert others == {"purenet"}


def test_the_parts_are_imported_on_first_use(report):
    assert {name.split(".")[1] for name in report["at_first"]} <= {"core", "kernels", "text"}
    assert all(hasattr(pn.kernels, name) for name in pn.kernels.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'Dence'"):
        _ = pn.Dence


def test_import_sets_no_option(report):
    assert report["options"] == []
    assert not report["environment"]


def test_import_starts_no_device(report):
    assert report["devices"] == 3


def test_a_star_import_gives_the_public_names_alone():
    names = {}
    exec("from purenet import *", names)
    assert {"Dense", "fit", "kernels", "losses"} <= names.keys() - {"__builtins__"} <= set(dir(pn))
    assert not {"ast", "core", "as_layer"} & names.keys()
    assert names["Run"] is pn.runs.Run
