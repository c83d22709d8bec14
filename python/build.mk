# make python        make the package in python/ usable from the checkout, with PYTHONPATH=python
# make python-test   its tests, with conda-forge's PyTorch; narrow with PYTEST_FLAGS='-k slices'

.PHONY: python python-test

# The package has one place for the library. In a checkout that is a link, and the library finds its core beside itself.
python: build/libpeerlane.so
	@mkdir -p python/peerlane/lib && ln -sf ../../../build/$(LIB_SONAME) python/peerlane/lib/

build: python
test: python-test

python-test: python
	env=$$(scripts/fetch.sh python)/env && PATH="$$env/bin:$$PATH" PYTHONPATH='$(CURDIR)/python' \
		python -m pytest -q -p no:cacheprovider python/tests $(PYTEST_FLAGS)
