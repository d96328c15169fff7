# `make -C benchmarks` installs the peers. It needs Python 3.12 and micromamba (or CONDA=conda).
# The benchmarks read the same PEERS_DIR from the environment, or take --peers.
PEERS_DIR ?= $(abspath ../.venv-peers)
PEERS_PYTHON ?= python3.12
CONDA ?= micromamba

PY := $(abspath $(PEERS_DIR))/py
STAN := $(abspath $(PEERS_DIR))/stan
LAYERS := $(abspath $(PEERS_DIR))/layers
CMDSTAN := $(STAN)/bin/cmdstan

.PHONY: peers python stan layers

peers: python stan layers
python: $(PY)/installed
stan: $(STAN)/tuned
layers: $(LAYERS)/installed

$(LAYERS)/installed: requirements-layer-peers.txt
	../.venv/bin/python -m pip install --quiet --no-deps --upgrade --target $(LAYERS) -r $<
	touch $@

$(PY)/installed: requirements-peers.txt
	$(PEERS_PYTHON) -m venv $(PY)
	$(PY)/bin/pip install --quiet -r $<
	touch $@

$(CMDSTAN):
	$(CONDA) create --yes --prefix $(STAN) --override-channels -c conda-forge cmdstan=2.39

# Stan at its fastest: this processor's instructions, no range checks, a precompiled header.
# Building the example does the one-off work, so that no timed compilation pays for it.
$(STAN)/tuned: | $(CMDSTAN)
	grep -v -E '^(PRECOMPILED_HEADERS|STAN_NO_RANGE_CHECKS|CXX|CXXFLAGS)\+?=' \
		$(CMDSTAN)/make/local > $(CMDSTAN)/make/local.new
	printf '%s\n' PRECOMPILED_HEADERS=true STAN_NO_RANGE_CHECKS=true CXXFLAGS+=-march=native \
		"CXX=$$(ls $(STAN)/bin/*-g++ $(STAN)/bin/*-clang++ 2>/dev/null | head -n 1)" \
		>> $(CMDSTAN)/make/local.new
	mv $(CMDSTAN)/make/local.new $(CMDSTAN)/make/local
	cd $(CMDSTAN) && MAKEFLAGS= make examples/bernoulli/bernoulli
	touch $@
