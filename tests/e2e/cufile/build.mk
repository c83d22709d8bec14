# build/gds-tools leads to NVIDIA's own programs, as conda-forge ships them.

.PHONY: build/gds-tools

build/gds-tools:
	@mkdir -p build && tools=$$(scripts/fetch.sh gds-tools) && ln -sfn "$$tools" $@

ifneq ($(findstring cufile,$(PKG))$(filter ./... ./tests/... ./tests/e2e/...,$(PKG)),)
test e2e: build/gds-tools
endif
