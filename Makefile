PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TRITON := .venv/triton
TICKET := Hello, my headphones arrived cracked, order 4821. I need this sorted today.

.PHONY: install demo test slow-tests recipes gpu-check families image-layouts mutations kernels histories autoscaling lint services image lock

install: $(INSTALLED)

# torch goes first and alone, so that pip takes the build that this machine is set up to get.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rayft needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q rayft
	touch $@

demo: install
	$(BIN)/python jobs/llama_fsdp.py name=demo data.eval=examples/tickets/eval.jsonl train.evals_per_epoch=3 \
	  rewards=exact_match train.eval_prompts=16 sampling.max_tokens=48
	$(BIN)/rayft generate runs/demo --base --system 'File the ticket as JSON.' --prompt '$(TICKET)'
	rm -f runs/demo-answers.jsonl
	$(BIN)/rayft eval runs/demo --answers runs/demo-answers.jsonl

# Apart from the other packages, where only the kernels' checks look: libraries would import it in every process.
# PyTorch's CUDA builds bring their own, which is why the lock leaves it out.
$(TRITON): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ 'triton==3.7.*'
	touch $@

# Ray clusters run alone: beside other work, their workers would look frozen.
test: install $(TRITON)
	$(BIN)/python -m tests.support.hub_models
ifdef PYTEST_ARGS
	$(BIN)/python -m pytest $(PYTEST_ARGS)
else
	$(BIN)/python -m pytest -m 'not cluster and not slow' --numprocesses 2 --dist loadfile
	$(BIN)/python -m pytest -m 'cluster and not slow'
endif

slow-tests: install $(TRITON)
	$(BIN)/python -m tests.support.hub_models
	$(BIN)/python -m pytest -m 'slow and not cluster' --numprocesses 2 --dist loadfile
	$(BIN)/python -m pytest -m 'slow and cluster'

# The manual's recipes, each in an empty folder and with tiny models.
recipes: install
	$(BIN)/python -m tests.docs.recipes

# Every model type in the installed transformers. It writes docs/reference/models.md.
families: install
	$(BIN)/python -m tests.families.sweep

# Seven vision-language families against the plain loop, in every layout and across a kill.
image-layouts: install
	$(BIN)/python -m pytest tests/families/image_layouts.py

# Each fused gradient is made wrong in turn, on a real model and a deep one. The start-up check must catch it.
mutations: install
	$(BIN)/python -m tests.support.hub_models
	$(BIN)/python -m tests.engine.mutations

# Builds every compiled kernel for an H100 without one, and checks that it serves every number of rows.
kernels: $(TRITON)
	$(BIN)/python -m benchmarks.kernels

# Supervision through generated histories of faults. `make test` runs the first thousand.
histories: install
	$(BIN)/python -m tests.launch.simulation 100000

# Ray's own autoscaler, with its provider of local stand-in nodes. It takes a few minutes.
autoscaling: install
	$(BIN)/python -m pytest tests/launch/autoscaling.py

# With whatever Python has PyTorch, transformers, PEFT and pytest: it installs and downloads nothing.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# An S3 server and a Kubernetes API server for the tests, which skip those parts without them.
services:
	cluster/install-test-services.sh

image: install
	docker build -f cluster/Dockerfile -t "$$($(BIN)/python -c 'import rayft; print(rayft.K8sConfig().image)')" .

# Run it in a fresh environment. Build labels such as +cpu are dropped, so that one lock serves every machine.
lock: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[aws]'
	{ echo '# The one lock for laptop, CI and GPU image. Written by `make lock`.'; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.txt
