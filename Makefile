# Needs only Python 3.11 or later. PYTHON picks the interpreter, and ARGS is passed on to the target's command.
#
#   make demo     a run that is killed in the middle of an action, and resumes (MODEL=provider:name for a real model)
#   make test     the test suite (BACKSTAY_TEST_LONG=1 adds the long tests)
#   make lint     style, formatting, types and layering
#   make docs     the manual as a searchable site, in site/
#   make bench    Backstay beside its peers (ARGS=--help)
#   make install  .venv with the package and the development tools
#   make pins     bring every pin file in line with its requirements (ARGS=--upgrade for newer versions)

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
UV := $(or $(shell command -v uv 2>/dev/null),$(BIN)/uv)
PIN := "$(UV)" pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: demo test lint docs bench install pins python

demo: .venv/has-package
	$(BIN)/backstay demo $(if $(MODEL),--model "$(MODEL)") $(ARGS)

# The tests start hundreds of processes, each of which would compile the package anew if it could not cache it.
test: install
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 8 $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

docs: .venv/has-docs
	$(BIN)/zensical build --clean $(ARGS)
	@echo "To read it at http://localhost:8000, run: $(BIN)/zensical serve"

bench: python
	"$(PYTHON)" -m benchmarks $(ARGS)

install: .venv/has-dev

pins: $(filter $(BIN)/uv,$(UV))
	$(PIN) $(ARGS) --all-extras pyproject.toml -o constraints.txt
	for source in benchmarks/pins/*.in tests/models/llama/*.in; do $(PIN) $(ARGS) $$source -o $${source%.in}.txt || exit; done

python:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Backstay needs Python 3.11 or later, but $(PYTHON) is $$("$(PYTHON)" -V 2>&1 | grep '^Python' || echo missing)."; \
		echo "Install a newer one and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2

$(BIN)/pip:
	@$(MAKE) --no-print-directory python MAKECMDGOALS="$(MAKECMDGOALS)"
	"$(PYTHON)" -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(INSTALL) uv

.venv/has-package: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/has-docs: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --editable ".[docs]"
	@touch $@ .venv/has-package

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --editable ".[dev]"
	@touch $@ .venv/has-package .venv/has-docs
