# build/python3 is the guest's Python, which has no PyTorch.

.PHONY: build/python3

build/python3: python
	@env=$$(scripts/fetch.sh safetensors) && ln -sf "$$env/env/bin/python3" $@

ifneq ($(findstring python,$(PKG))$(filter ./... ./tests/... ./tests/e2e/...,$(PKG)),)
test e2e: build/python3
endif
