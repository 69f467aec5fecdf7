# Every target does its own set-up. `make install EXTRA=gpu` switches the environment to GPUs.
EXTRA ?= $(if $(wildcard .venv/installed-gpu),gpu,cpu)
PYTHON ?= python3
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
UV := .tools/uv/bin/uv
INSTALLED := .venv/installed-$(EXTRA)

.PHONY: install run lint test test-all bench model test-tools constraints overlays
.NOTPARALLEL:

install: $(INSTALLED)
	@scripts/install-tool redis-server || echo "Going on without Redis: grammars stay in memory."

run: install
	exec .venv/bin/guiderail up $(CONFIG)

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: lint test-tools model
	.venv/bin/pytest $(ARGS)

test-all: lint test-tools model
	.venv/bin/pytest -m "slow or not slow" $(ARGS)

bench: install model
	.venv/bin/python -m benchmarks $(ARGS)

model: $(INSTALLED)
	.venv/bin/hf download --quiet $(MODEL) \
		--include "*.json" --include "*.txt" --include "*.safetensors" --exclude "*/*"

test-tools: $(UV)
	@scripts/install-tool redis-server
	@scripts/install-tool kustomize

# After a change to the dependencies.
constraints: $(UV)
	for extra in cpu gpu; do \
		$(UV) export --quiet --extra $$extra --no-hashes --no-emit-project --no-header \
			--no-annotate -o constraints-$$extra.txt >/dev/null || exit; \
	done

# After a change to a config or to the way that it is rendered.
overlays: $(INSTALLED)
	for overlay in k8s/overlays/*; do \
		.venv/bin/guiderail render --as rayservice configs/$${overlay##*/}.yaml \
			> $$overlay/rayservice.yaml || exit; \
	done

$(UV):
	@PYTHON=$(PYTHON) scripts/install-tool uv

# The two builds of vLLM own the same files, so a switch starts afresh.
$(INSTALLED): pyproject.toml constraints-$(EXTRA).txt | $(UV)
	$(if $(filter-out $@,$(wildcard .venv/installed-*)),rm -rf .venv)
	test -x .venv/bin/python || $(UV) venv --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv
	$(UV) pip install --python .venv/bin/python --compile-bytecode \
		-e '.[$(EXTRA)]' --group dev -c constraints-$(EXTRA).txt
	touch $@
