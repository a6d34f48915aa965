PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BENCHMARKS ?=
# torchrec asks for a CUDA build of fbgemm and an old torchmetrics, and forgets iopath, so its needs are listed by hand.
TORCHREC_NEEDS := iopath pyre-extensions tensordict tqdm

.PHONY: demo demo-large test test-slow test-pretend test-portable test-lowest test-newest lint bench trust gpu

# Every step is also checked, which takes most of the time. Without the limit, the models learn more, in over 4 minutes.
demo: .venv/.installed
	$(BIN)/python -m fastexp.train -m dataset=seld,criteo,translation,clips impl=reference,optimized trainer.max_steps=40

demo-large: .venv/.installed
	$(BIN)/python -m fastexp.train -m experiment=many_scenes,million_rows,large_vocabulary,many_labels impl=reference,optimized

test: $(VENV)/.triton .venv-moto/.installed
	$(BIN)/python -m compileall -q fastexp  # Under PYTHONDONTWRITEBYTECODE, each job would compile it anew.
	$(BIN)/python -m pytest -n 2 -m 'not slow'

# The rest, most of which start real processes. CI runs both.
test-slow: test-pretend .venv-moto/.installed
	$(BIN)/python -m pytest -n 2 -m slow

# On a GPU that is only pretended: it computes on the CPU, and enforces a card's rules.
test-pretend: $(VENV)/.triton
	for kind in cuda mps; do PRETEND_GPU=$$kind PYTHONPATH=$(CURDIR)/tests/pretend $(BIN)/python -m pytest -n 2 tests/pretend || exit 1; done

# On Linux, without what only Linux has.
test-portable: .venv/.installed
	PYTHONPATH=$(CURDIR)/tests/portable $(BIN)/python -m pytest -n 2

# The whole suite on the lowest torch that pyproject.toml allows, and on the newest release. Each takes 7 GB.
test-lowest test-newest: test-%: .venv-%/.triton
	$(MAKE) --keep-going test test-slow VENV=.venv-$*

# For a machine with an NVIDIA card: the kernels' tests, the benchmark, and the other tests, which then train on it.
GPU_TESTS = $(BIN)/python -m pytest -n auto --maxprocesses 12 --fail-aloud --tb=short
gpu: .venv/.triton
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU.")'
	status=0; $(GPU_TESTS) -m gpu || status=1; $(BIN)/python -m benchmarks gpu || status=1; \
		$(GPU_TESTS) -m 'not gpu' || status=1; exit $$status

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every benchmark runs, even after one has missed a target, and writes its rows in benchmarks/results.md.
bench: .venv-peers/.installed .venv-moto/.installed
	.venv-peers/bin/python -m benchmarks $(BENCHMARKS)

# How often a verdict is wrong, resuming fails, a check cries wolf, or an interval misleads. It takes three hours.
trust: .venv/.installed
	status=0; for name in drawn verdicts distributions two_scripts soak false_alarms calibration; do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fastexp needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
	touch $@

# Triton and TorchRec are apart from the rest, since they take 1 GB that the demo does not need. A CUDA build of torch brings its own.
.venv/.triton: .venv/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[triton]' $(TORCHREC_NEEDS)
	test "$$(uname)" != Linux || $(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0 \
		$$($(BIN)/python -c 'import torch; print("fbgemm-gpu" if torch.version.cuda else "fbgemm-gpu-cpu")')==1.8.0
	touch $@

# The tests' S3 server. Its pins clash with those of s3fs.
.venv-moto/.installed:
	$(PYTHON) -m venv .venv-moto
	.venv-moto/bin/python -m pip install --quiet 'moto[s3]==5.2.7' flask flask-cors
	touch $@

# These builds of torch bring the Triton that suits them. Before 3.7.1, its interpreter needs an older NumPy.
.venv-lowest/.triton: TORCH = $(shell sed -n 's/.*"torch>=\(.*\)",/torch==\1/p' pyproject.toml) 'numpy<2.4'
.venv-newest/.triton: TORCH = --upgrade torch
.venv-lowest/.triton .venv-newest/.triton: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch=' constraints.txt >$(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt $(TORCH) --editable '.[test]'
	touch $@

# OML pins NumPy 1, so its needs are listed by hand too.
.venv-peers/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dask,profile,s3]' \
		duckdb faiss-cpu gdown pandas polars scikit-learn tensorstore transformers validators torchmetrics==1.0.3 $(TORCHREC_NEEDS)
	.venv-peers/bin/python -m pip install --quiet --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0 \
		open-metric-learning==4.0.0 pytorch-metric-learning==2.9.0
	touch $@
