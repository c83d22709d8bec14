# make build/safetensors   models saved by conda-forge's safetensors library, or by that of SAFETENSORS_PYTHON=PATH

SAFETENSORS_PYTHON ?= $$(scripts/fetch.sh safetensors)/env/bin/python

.PHONY: build/safetensors

build/safetensors: build/safetensors/odd.json

# The script writes this file last.
build/safetensors/odd.json: tests/safetensors/save_models.py
	@rm -rf $(@D) && python="$(SAFETENSORS_PYTHON)" && "$$python" $< $(@D)

test: build/safetensors

ifneq ($(findstring safetensors,$(PKG))$(findstring gpucheck,$(PKG))$(filter ./... ./tests/... ./tests/e2e/...,$(PKG)),)
e2e: build/safetensors
endif
