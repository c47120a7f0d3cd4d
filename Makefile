# Needs only make and a Python 3 with venv. ARGS is passed to a target's command: make test ARGS="-k uniqueness"

# uv finds this version on the PATH, or downloads it. PYTHON=3.15 or PYTHON=/path/to/python selects another.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(PYTHON_VERSION)

# Tests mostly wait for services, so JOBS exceeds the core count. JOBS=0 runs them in one process.
JOBS ?= 4

# Many images set this, which makes every subprocess of a test recompile its imports.
unexport PYTHONDONTWRITEBYTECODE

DEV = .venv/bin
PYTEST = $(DEV)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
UV = .venv-uv/bin/uv
PIP = .venv-uv/bin/python -m pip --disable-pip-version-check
COMPILE = $(UV) pip compile --quiet --universal --python-version $(PYTHON_VERSION) --no-annotate \
	--custom-compile-command "make pins" $(ARGS)

# uv installs several times faster than pip, but does not read pip's settings, such as a company's mirror.
define install
@echo "Setting up $(@D); later runs reuse it." >&2
@$(UV) venv --quiet --clear --python $(PYTHON) $(@D)
@$(UV) pip install --quiet --python $(@D) $(INSTALL_OPTIONS) --constraint constraints.txt --editable $(1) \
	|| $(PIP) --python $(@D) install --quiet $(INSTALL_OPTIONS) --constraint constraints.txt --editable $(1)
@touch $@
endef

.PHONY: help demo test slow services lint docs benchmark latency campaign faults differential cluster upgrade pins

help:
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

demo: .venv-demo/ready ## Run a demo gate on embedded services
	@.venv-demo/bin/streamdq demo --rules rules/assets.yaml $(ARGS)

test: .venv/ready ## Run the tests, on real Kafka and Redis
	$(PYTEST) -m "not slow" $(ARGS)

slow: .venv/ready ## Run the slowest tests, which `make test` omits
	$(PYTEST) -m slow $(ARGS)

services: .venv/ready ## Start Kafka and Redis, and print their addresses
	@$(DEV)/python -m tests.services

lint: .venv/ready ## Check style, types and the direction of imports
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

docs: .venv/ready ## Regenerate the command and SQL references and the editor schemas
	$(DEV)/python docs/generate_cli.py
	$(DEV)/python docs/generate_sql.py
	$(DEV)/python -m streamdq.authoring.schemas schemas

benchmark: .venv/ready ## Measure throughput against Kafka Streams, Flink and a plain copy
	@$(DEV)/python -m benchmarks.gate $(ARGS)

latency: .venv/ready ## Measure source-to-clean latency against Kafka Streams and Flink
	@$(DEV)/python -m benchmarks.latency $(ARGS)

campaign: .venv/ready ## Check every record through 300 faults on three brokers, in about an hour
	@$(DEV)/python -m tests.campaign $(ARGS)

faults: .venv/ready ## Inject every fault type once on one broker, in about 2 minutes
	$(DEV)/pytest tests/campaign/short.py $(ARGS)

differential: .venv/ready ## Compare 100,000 random SQL expressions with PostgreSQL, and fuzz the parser
	$(DEV)/python -m tests.core.sql.differential $(ARGS)
	$(DEV)/python -m tests.core.sql.fuzz 100000

cluster: .venv/ready ## Test replication and broker outages on three brokers
	$(DEV)/pytest tests/gate/three_brokers.py $(ARGS)

upgrade: .venv/ready ## Check that this code takes over a running gate from release 0.1.0
	$(DEV)/pytest tests/golden/upgrade.py $(ARGS)

pins: .venv-uv/ready ## Pin new dependencies; ARGS=--upgrade also upgrades existing pins
	$(COMPILE) --all-extras pyproject.toml --output-file constraints.txt
	$(COMPILE) benchmarks/programs/quix.in --output-file benchmarks/programs/quix.txt

.venv-demo/ready: pyproject.toml constraints.txt .python-version | .venv-uv/ready
	$(call install,'.[geo]')

.venv/ready: pyproject.toml constraints.txt .python-version | .venv-uv/ready
	$(call install,'.[dev]')

.venv-uv/ready:
	@python3 -m venv --clear $(@D)
	@$(PIP) install --quiet uv==0.14.1
	@touch $@
