PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
INSTALLED := .venv/.installed
# The export test runs this llama.cpp, or one on PATH. It is skipped if neither exists.
LLAMA := $(if $(shell command -v micromamba),.venv/llama/bin/llama-server)
# The report tests need Chromium, which is installed with apt for root. They are skipped without it.
CHROMIUM := $(shell ! command -v chromium >/dev/null && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && echo chromium)

.PHONY: demo test install bench format chromium

demo: $(INSTALLED)
	$(BIN)/corrsteer refit

test: $(INSTALLED) $(LLAMA) $(CHROMIUM)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest

bench: $(INSTALLED)
	$(BIN)/python benchmarks/protocol.py clinc
	$(BIN)/python benchmarks/protocol.py bbq-ambiguous
	$(BIN)/python benchmarks/collecting.py long
	$(BIN)/python benchmarks/collecting.py uneven
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/cli_latency.py --study
	$(BIN)/python benchmarks/decoding.py

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python -m docs.generate_pages

install: $(INSTALLED)

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "CorrSteer needs Python 3.14 or newer. Try: make PYTHON=/path/to/python")'
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): .venv/pyvenv.cfg requirements.txt pyproject.toml
	@echo "Installing into .venv, about 8 GB with CUDA's libraries; this takes a few minutes."
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/llama/bin/llama-server: | $(INSTALLED)
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/llama" --channel conda-forge 'llama.cpp=*=cpu*'

chromium:
	-apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends chromium fonts-dejavu-core >/dev/null
