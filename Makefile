# Every target sets up what it needs in .venv.

PYTHON ?= python3
VENV ?= .venv
# A folder of 16 kHz speech. `make test` uses it if given; `make bench` needs it.
SPEECH ?=
# A folder of files from other tools, for `make test`.
SAMPLES ?=
# A folder with Kaldi's steps/ and utils/, such as its egs/wsj/s5, for tests and benchmarks.
KALDI_SCRIPTS ?=
# A folder with openai/whisper-tiny, for `make test-slow`. `make whisper` fetches it.
WHISPER ?= $(wildcard $(CURDIR)/.tools/whisper-tiny)
# The same for facebook/wav2vec2-base-960h and `make wav2vec2`.
WAV2VEC2 ?= $(wildcard $(CURDIR)/.tools/wav2vec2-base-960h)
# A Python for aarch64, which `make test-slow` runs under qemu. `make aarch64` installs it.
AARCH64 ?= $(wildcard $(CURDIR)/.tools/aarch64)
# NeMo, ESPnet and the other toolkits, for `make test-slow`. `make toolkits` installs them.
TOOLKITS ?= $(wildcard $(CURDIR)/.tools/toolkits)
# Kaldi's programs. Without them, the tests that need them are skipped.
KALDI_BIN ?= $(CURDIR)/.tools/kaldi/bin

BIN := $(VENV)/bin
export KALDI_BIN

.PHONY: demo test test-slow lint bench stress install-check gpu-check kaldi whisper wav2vec2 aarch64 toolkits docs bytecode clean

demo: $(VENV)/$(if $(shell command -v nvidia-smi),.torch,.base)
	PATH="$$(cd $(BIN) && pwd):$$PATH" recipes/demo/run.sh build/demo

test: CHOSEN = not slow
test-slow: CHOSEN = slow
test test-slow: $(VENV)/.dev bytecode
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 FEATKIT_SPEECH="$(SPEECH)" FEATKIT_SAMPLES="$(SAMPLES)" \
	  FEATKIT_WHISPER="$(WHISPER)" FEATKIT_WAV2VEC2="$(WAV2VEC2)" FEATKIT_KALDI_SCRIPTS="$(KALDI_SCRIPTS)" \
	  FEATKIT_AARCH64="$(AARCH64)" FEATKIT_TOOLKITS="$(TOOLKITS)" \
	  $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m "$(CHOSEN)" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench bytecode
	@test -n "$(SPEECH)" || { echo "Name a folder of 16 kHz speech: make bench SPEECH=DIR" >&2; exit 2; }
	@test -x "$(KALDI_BIN)/compute-fbank-feats" || $(MAKE) kaldi
	FEATKIT_KALDI_SCRIPTS="$(KALDI_SCRIPTS)" $(BIN)/python -m tests.bench --speech "$(SPEECH)" $(ARGS)

stress: $(VENV)/.dev bytecode
	$(BIN)/python -m tests.stress $(ARGS)

install-check: $(VENV)/.dev
	FEATKIT_KALDI_SCRIPTS="$(KALDI_SCRIPTS)" $(BIN)/pytest tests/install $(ARGS)

# Installs nothing: it runs from the source tree, on a Python that has torch already.
gpu-check: GPU_PYTHON ?= $(if $(wildcard $(VENV)/.dev),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)/src
gpu-check:
	$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	mkdir -p build
	CI=true OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
	  $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal tests/engines/cuda; tests=$$?; \
	  $(GPU_PYTHON) -m tests.bench.gpu $(ARGS) > build/gpu.md; bench=$$?; \
	  cat build/gpu.md; exit $$((tests || bench))

# As an installed package has it. Under PYTHONDONTWRITEBYTECODE each run would compile the source.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q src

kaldi:
	test -x .tools/kaldi/bin/compute-fbank-feats || \
	  micromamba create -y -q -p "$(CURDIR)/.tools/kaldi" -c conda-forge 'kaldi=5.5.1172=cpu*'

whisper: MODEL = openai/whisper-tiny
wav2vec2: MODEL = facebook/wav2vec2-base-960h
whisper wav2vec2: $(VENV)/.dev
	$(BIN)/python -c "import huggingface_hub as hub; hub.snapshot_download('$(MODEL)', \
	  local_dir='.tools/$(notdir $(MODEL))', allow_patterns=['*.json', '*.txt', 'model.safetensors'])"

aarch64: | $(BIN)/python
	test -x .tools/aarch64/bin/python || micromamba create -y -q -p "$(CURDIR)/.tools/aarch64" \
	  --platform linux-aarch64 -c conda-forge python=3.12 sysroot_linux-aarch64=2.28
	test -d .tools/aarch64/lib/python3.12/site-packages/llvmlite || $(BIN)/pip install -q \
	  --target .tools/aarch64/lib/python3.12/site-packages --python-version 3.12 --only-binary :all: \
	  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy llvmlite

# A folder for each list of pinned packages. The tests put it on the path of a child process, which
# takes torch and the rest from $(VENV). It is filled again when its list or the Python changes.
# A line of a list that starts with `# pip:` has more flags for pip.
toolkits: $(VENV)/.dev
	set -e; for list in tests/toolkits/packages/*.txt; do \
	  folder=.tools/toolkits/$$(basename $$list .txt); \
	  wanted=$$($(BIN)/python -V; cksum < $$list); \
	  test "$$wanted" != "$$(cat $$folder/.installed 2>/dev/null)" || continue; \
	  rm -rf $$folder; \
	  $(BIN)/python -m pip install -q --disable-pip-version-check --no-deps --target $$folder \
	    $$(sed -n 's/^# pip: //p' $$list) -r $$list; \
	  echo "$$wanted" > $$folder/.installed; \
	done

docs: $(VENV)/.dev
	$(BIN)/python -m tests.support.reference_page
	$(BIN)/python -m tests.support.picture

clean:
	rm -rf build $(VENV) .tools

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.torch: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[torch]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[torch,cluster,parquet,lilcom,plot,dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install -q -e '.[bench]'
	touch $@
