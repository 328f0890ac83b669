PYTHON ?= python3
SHELL := bash
BIN := .venv/bin
INSTALLED := .venv/.installed
TOOLS := .venv/.tools
PYTHON_VERSION := $(shell cat .python-version)
INSTALL := $(BIN)/uv pip install --quiet --python .venv --constraints requirements.lock \
  --only-binary :all: --no-binary colorscout --compile-bytecode

.PHONY: quick test soak wheel-check figures docs install lock

quick: $(INSTALLED)
	$(BIN)/colorscout run quick

test: $(TOOLS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

soak: $(TOOLS)
	COLORSCOUT_KILLS=50 $(BIN)/pytest tests/integration/test_fault_tolerance.py -k killed

wheel-check: $(INSTALLED)
	.ci/wheel-check

# Every published scout's report. Only the pictures that the docs show are committed, with their data.
figures: $(INSTALLED)
	for scout in $(notdir $(basename $(wildcard results/scouts/*.json))); do \
	  $(BIN)/colorscout figures $$scout --store results || exit; \
	done
	rm -rf figures
	for name in $$(grep -rhoP 'figures/\K[\w-]+/[\w-]+(?=\.png)' README.md docs); do \
	  mkdir -p figures/$${name%/*} && cp results/reports/$$name.{png,csv} figures/$${name%/*} || exit; \
	done

docs: $(INSTALLED)
	$(BIN)/python docs/generate_reference.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock .python-version
	@found=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null); \
	  [[ $$found == $(PYTHON_VERSION) ]] || { echo "colorscout needs Python $(PYTHON_VERSION), and" \
	  "$(PYTHON) is $${found:-missing}; try: make PYTHON=python$(PYTHON_VERSION)" >&2; exit 1; }
	@[[ -d .venv/lib/python$(PYTHON_VERSION) ]] || $(PYTHON) -m venv --clear .venv
	@$(BIN)/pip install --quiet --quiet --only-binary :all: --constraint requirements.lock uv
	$(INSTALL) --editable ".[kaleido]"
	@touch $@

$(TOOLS): $(INSTALLED)
	$(INSTALL) --editable ".[kaleido,wandb,dev]"
	@touch $@

# Pin the latest releases. Whichever build of torch is installed pins its own GPU libraries.
lock: $(INSTALLED)
	echo uv | $(BIN)/uv pip compile --quiet - pyproject.toml --all-extras --only-binary :all: \
	  --python .venv --no-header --no-annotate \
	  | sed -E '/^(nvidia-|cuda-|triton)/d; s/\+[a-z0-9.]+$$//' > .venv/lock
	mv .venv/lock requirements.lock
