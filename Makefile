# Every target sets up what it needs under .venvs/. docs/install.md has the details.

# Set these on the command line, as in: make run ARGS="--recipe wide" PYTHON=3.12 CUDA=none
ARGS =
PYTHON =
CUDA = auto
ENVIRONMENT = default
GATE_JAX_VERSIONS = 0.12.1 0.11.2

# Any Python from 3.11 on can start the set-up, which then looks for the newest.
LAUNCHER := $(shell for python in python3 python $(addprefix python3.,11 12 13 14 15) \
	"$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/*/bin/python3; do \
	"$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo "$$python" && break; done)
SET_UP = "$(or $(LAUNCHER),$(PYTHON),$(error purenet needs Python 3.11 or newer; none was found))" \
	-m scripts.environment --python "$(PYTHON)"
VENV_PYTHON = .venvs/$(ENVIRONMENT)/bin/python
SELECTION =
EXTRAS =

.PHONY: run test slow lint docs benchmark gates constraints environment clean
.NOTPARALLEL:

run: environment
	$(VENV_PYTHON) -m experiments.mnist_cnn $(ARGS)

environment:
	@$(SET_UP) $(ENVIRONMENT) --cuda $(CUDA)

# By default each worker would claim three quarters of a GPU's memory.
test slow:
	@$(SET_UP) $(ENVIRONMENT) --cuda $(CUDA) --extra test $(EXTRAS)
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(VENV_PYTHON) -m pytest --numprocesses 2 --dist worksteal \
		$(SELECTION) $(ARGS)

# Compiling is most of these tests' time. UNOPTIMIZED=0 compiles as users do.
UNOPTIMIZED = 1
test: export JAX_DISABLE_MOST_OPTIMIZATIONS = $(UNOPTIMIZED)

# `make gates` runs the slow tests of the kernels.
slow: SELECTION = -m slow --ignore=tests/kernels
slow: EXTRAS = --extra peers

lint:
	@$(SET_UP) $(ENVIRONMENT) --cuda $(CUDA) --extra test --extra lint
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m mypy

docs:
	@$(SET_UP) $(ENVIRONMENT) --cuda $(CUDA) --extra docs
	$(VENV_PYTHON) -m zensical build --clean --strict
	$(VENV_PYTHON) docs/reference/_check_site.py

benchmark:
	@$(SET_UP) $(ENVIRONMENT) --cuda $(CUDA) --extra benchmark
	$(VENV_PYTHON) -m benchmarks $(ARGS)

gates: $(addprefix gates-,$(GATE_JAX_VERSIONS))

# The pinned jax gets both gates. The interpreter is slow, so any other gets only the compiler.
# Both also run the test of a fault in the CPU convolution of jax 0.11. The largest groups start first.
gates-%:
	@$(SET_UP) $@ --gates $*
	JAX_PLATFORMS=cpu PURENET_REQUIRE_GATES=1 .venvs/$@/bin/python -m pytest \
		tests/kernels$(if $(shell grep "^jax==$* " constraints.txt),,/gpu/test_compiler.py) \
		-m slow --numprocesses 2 --dist loadgroup $(ARGS)
	JAX_PLATFORMS=cpu .venvs/$@/bin/python -m pytest tests/kernels/test_reach.py -k padding_longer $(ARGS)

# Needs uv. Keeps the versions that are there, unless ARGS=--upgrade.
constraints:
	uv pip compile pyproject.toml --quiet --universal --all-extras --python-version 3.11 \
		--no-annotate --custom-compile-command "make constraints" -o constraints.txt $(ARGS)

clean:
	rm -rf .venvs
