PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin

.PHONY: demo test test-gpu lint servers

demo: .venv/installed
	$(BIN)/druthers demo --out out/demo --seed $(SEED)

test: .venv/installed
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

test-gpu: .venv/installed
	$(BIN)/pytest -q tests/test_gpu.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Real servers, for the tests of `logprobs` and `export`.
servers: .servers/llama-cpp-python .servers/llama.cpp .servers/ollama

.servers/ollama:
	micromamba create -qy -p $(CURDIR)/$@ -c conda-forge 'ollama=0.24.0=cpu*'

.servers/llama-cpp-python:
	micromamba create -qy -p $(CURDIR)/$@ -c conda-forge llama-cpp-python=0.3.16 jinja2

.servers/llama.cpp:
	micromamba create -qy -p $(CURDIR)/$@ -c conda-forge 'llama.cpp=8646=cpu*'

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[train,quantise,gguf,served,tensorboard,wandb,dev]"
	touch $@
