# Needs Python 3.11 or newer, make and a C compiler. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin
export NNC_BUILD_DIR := $(CURDIR)/build/objects

C_SOURCES := $(wildcard native/*/*.[ch] native/cuda/*.cu*)
EXTENSION := nnc/_native.abi3.so
OTHER_BUILDS := test-sanitized test-races test-clang test-aarch64 test-macos
# pip skips compiling bytecode, to save time. Python must then be allowed to cache it on first use.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
# Prints a list of requirements from pyproject.toml.
requirements = $(BIN)/python -c "import tomllib; \
	print(*tomllib.load(open('pyproject.toml', 'rb'))['project']$(1), sep='\n')"

.PHONY: demo classify chat test test-cuda cuda-budget $(OTHER_BUILDS) test-oldest test-package \
	docs wheels gpu-wheels gpu-check lint soak fuzz benchmark benchmark-table cost-model build clean

demo: build
	$(BIN)/nnc train examples/digits.yaml --output build/demo --restart
	$(BIN)/nnc run build/demo/model.yaml --input examples/digits/test.npz

# Downloads a pretrained ResNet-18.
classify: build .venv/.examples
	$(BIN)/python examples/classify.py $(ARGS)

# Downloads SmolLM2-135M-Instruct. The prompt goes through the environment, unexpanded, so that
# neither make nor the shell takes any of it for code.
unexport PROMPT
chat: export NNC_PROMPT := $(if $(filter command,$(origin PROMPT)),$(value PROMPT))
chat: build .venv/.examples
	$(BIN)/python examples/chat.py $(ARGS) $${NNC_PROMPT:+-- "$$NNC_PROMPT"}

test: build .venv/.test
	$(BIN)/python -m pytest -n auto $(ARGS)

# Compiles for real GPUs, and runs the kernels under host emulation. Needs g++ but no GPU.
test-cuda: build .venv/.test .venv/.cuda .venv/.sass
	$(BIN)/python -m tests.cuda -n auto $(ARGS)

# Counts the launches, bytes and waits of real models on a GPU. Needs neither a GPU nor nvcc.
cuda-budget: build
	$(BIN)/python -m benchmarks.cuda_budget $(ARGS)

# Runs the kernel tests on another build of the extension. docs/testing.md says what each needs.
$(OTHER_BUILDS): test-%: .venv/.test
	$(BIN)/python -m tests.builds $* $(ARGS)

test-aarch64 test-macos: .venv/.wheels

# Runs the tests with the oldest release of each dependency that pyproject.toml allows.
test-oldest: build .venv/.test .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -m pytest -n auto $(ARGS)

# Writes the sdist and manylinux wheels to dist. docs/installing.md says what that needs.
MACHINES ?= x86_64 aarch64
wheels: .venv/.wheels
	.ci/wheels dist $(MACHINES)

test-package: build .venv/.wheels
	.ci/packages

# For a GPU machine without a network: run this on a machine that has one, then copy .wheels.
gpu-wheels:
	PYTHON=$(PYTHON) .ci/gpu wheels

gpu-check:
	PYTHON=$(PYTHON) .ci/gpu $(ARGS)

# These two take minutes, so CI leaves them out.
soak: build .venv/.test
	$(BIN)/python -m pytest -s tests/stress/soak.py tests/stress/huge.py $(ARGS)

fuzz: build .venv/.test
	$(BIN)/python -m tests.stress.fuzz $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES) $(wildcard tests/cuda/emulator/* tests/cuda/*.cu tests/builds/*.[ch])

# Builds the manual as a site in build/site. Any warning is an error.
docs: build .venv/.docs
	$(BIN)/python -m mkdocs build

benchmark: build .venv/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# The first table of docs/performance.md, and its chart.
SEED ?= 3031
DRAWN := models training convolution gemm reduction index_select
benchmark-table: build .venv/.benchmark
	$(BIN)/python -m benchmarks models held_out training $(DRAWN:=:$(SEED)) $(ARGS)

cost-model: build
	$(BIN)/python -m benchmarks.cost_model $(ARGS)

build: $(EXTENSION)

$(EXTENSION): .venv/.installed $(C_SOURCES) native/build.py native/sources.py
	$(BIN)/python setup.py --quiet build_ext --inplace

.venv/.installed: pyproject.toml
	@echo "Setting up .venv and compiling nnc, which takes a few minutes the first time."
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) "setuptools>=77" --editable .
	touch $@

# Installs the dependencies of one of pyproject.toml's extras.
.venv/.%: .venv/.installed
	$(call requirements,['optional-dependencies']['$*']) > $@.txt
	$(PIP_INSTALL) --requirement $@.txt
	mv $@.txt $@

.venv/oldest: .venv/.installed
	rm -rf $@
	$(call requirements,['dependencies']) | sed 's/>=/==/' > $@.txt
	$(PIP_INSTALL) --only-binary=:all: --target $@ --requirement $@.txt

clean:
	rm -rf .venv .wheels build dist *.egg-info $(EXTENSION)
