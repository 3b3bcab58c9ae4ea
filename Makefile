PYTHON ?= python3
PROFILE ?= quick
WORKSPACE ?= out/laptop
BIN := .venv/bin
READY := .venv/.installed
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Containers often set this. Each of the hundreds of kernels would then compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup reproduce figures keep docs lab export test lint unit notebooks smoke frameworks

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-10s %s\n", $$1, $$2}' Makefile

setup: $(READY)  ## Build .venv with the pinned packages

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11, 5) and "Python 3.11.5 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	touch $@

reproduce: $(READY)  ## Train, evaluate and draw; PROFILE=smoke, quick, laptop, pretrained or paper
	$(BIN)/fimi reproduce --profile $(PROFILE)

figures: $(READY)  ## Redraw paper_figures/ from the committed runs
	$(BIN)/fimi figures --out paper_figures --store-outputs

keep: $(READY)  ## Make the runs and models of WORKSPACE the committed ones
	$(BIN)/python -c 'import sys; from fimi_banking.pipeline.keeping import keep; print(*keep(*sys.argv[1:]), sep="\n")' '$(WORKSPACE)' paper_figures
	$(MAKE) figures

docs: $(READY)  ## Build the offline site; open out/site/index.html
	rm -rf out/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site --doctree-dir out/doctrees . out/site

lab: $(READY)  ## Open the notebooks in JupyterLab
	$(BIN)/jupyter lab --ip=127.0.0.1 nbs/index.ipynb

export: $(READY)  ## Format and clean the notebooks, then export the package
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

test: lint unit notebooks smoke  ## Everything that CI runs

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

unit: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup -m 'not smoke'

# The papermill notebooks run in `smoke`; these are all the others.
notebooks: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2 --skip-folder-re '^([_.]|experiments|paper)'

frameworks:  ## Check the Inspect, verifiers and OpenEnv adapters, each in its own environment
	set -e; for name in inspect verifiers openenv; do \
	  $(PYTHON) -m venv out/frameworks/$$name; \
	  out/frameworks/$$name/bin/python -m pip install --quiet ".[$$name]"; \
	  out/frameworks/$$name/bin/python tests/check_framework.py $$name; \
	done

smoke: $(READY)
	$(BIN)/pytest --quiet -m smoke tests/pipeline
