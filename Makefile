# Every target does its own set-up. `make install EXTRA=gpu-latest` switches the environment to GPUs.
EXTRA ?= $(or $(patsubst .venv/installed-%,%,$(wildcard .venv/installed-*)),cpu)
PYTHON ?= python3
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
UV := .tools/uv/bin/uv
INSTALLED := .venv/installed-$(EXTRA)
GPU_PATH_TESTS := -p no:schemathesis tests/gpu_path tests/grammar_cache/test_slim.py \
	tests/deployments/engine/test_request_masks.py \
	tests/deployments/engine/tiers/test_tiered_engines.py \
	tests/deployments/engine/tiers/test_vllm_names.py \
	tests/deployments/engine/test_arguments.py::test_production_configs_pass_through_vllms_argument_class
# Given ARGS, only the tests that they name run.
on_gpu_path = $(if $(ARGS),true,scripts/on-gpu-path $(1) .venv/bin/pytest)

.PHONY: install run lint test test-quick test-all test-gpu bench chaos model test-tools constraints overlays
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

test-quick: test-tools model
	.venv/bin/pytest --ignore tests/e2e -p no:schemathesis \
		-m "not slow and not serving and not lengthy" $(ARGS)

test: lint test-tools model
	$(call on_gpu_path,0.35) $(GPU_PATH_TESTS)
	.venv/bin/pytest $(ARGS)

test-all: lint test-tools model
	@scripts/install-tool kubernetes
	$(call on_gpu_path,0.35) $(GPU_PATH_TESTS) -m "slow or not slow"
	$(call on_gpu_path,0.32) $(GPU_PATH_TESTS) -m "slow or not slow"
	.venv/bin/pytest -m "slow or not slow" $(ARGS)

# On a machine with a GPU. It switches an environment that has the CPU build.
test-gpu:
	$(MAKE) install model EXTRA=$(patsubst cpu,gpu-latest,$(EXTRA))
	GUIDERAIL_TEST_DEVICE=gpu .venv/bin/pytest $(GPU_PATH_TESTS) -m "slow or not slow"
	GUIDERAIL_TEST_DEVICE=gpu $(MAKE) bench EXTRA=$(patsubst cpu,gpu-latest,$(EXTRA))

bench: install model
	.venv/bin/python -m benchmarks $(ARGS)

chaos: install model
	.venv/bin/python -m benchmarks.chaos $(ARGS)

model: $(INSTALLED)
	.venv/bin/hf download --quiet $(MODEL) \
		--include "*.json" --include "*.txt" --include "*.safetensors" --exclude "*/*"

test-tools: $(UV)
	@scripts/install-tool redis-server
	@scripts/install-tool kustomize
	@scripts/install-tool agents

# After a change to the dependencies.
constraints: $(UV)
	for extra in cpu gpu gpu-latest; do \
		$(UV) export --quiet --extra $$extra --no-hashes --no-emit-project --no-header \
			--no-annotate -o constraints-$$extra.txt >/dev/null || exit; \
	done

# After a change to a config or to the way that it is rendered.
overlays: $(INSTALLED)
	for overlay in k8s/overlays/*; do for part in rayservice budgets; do \
		.venv/bin/guiderail render --as $$part configs/$${overlay##*/}.yaml \
			> $$overlay/$$part.yaml || exit; \
	done; done

$(UV):
	@PYTHON=$(PYTHON) scripts/install-tool uv

# The builds of vLLM own the same files, so a switch starts afresh.
$(INSTALLED): pyproject.toml constraints-$(EXTRA).txt | $(UV)
	$(if $(filter-out $@,$(wildcard .venv/installed-*)),rm -rf .venv)
	test -x .venv/bin/python || $(UV) venv --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv
	$(UV) pip install --python .venv/bin/python --compile-bytecode \
		-e '.[$(EXTRA)]' --group dev -c constraints-$(EXTRA).txt
	touch $@
