# make cuda-check   compile peerlane_ring.cuh and examples/ring with conda-forge's nvcc, or with NVCC=PATH

RING_SOURCES := cgo/peerlane.h cgo/peerlane_ring.cuh examples/ring/echo.cuh tests/ringkernel/build.mk
RING_SHIM := $(wildcard tests/ringkernel/cpu/*.h tests/ringkernel/cpu/cuda/*)
RING_CXX = sed -E 's/(\w+<[^<>]+>)<<<(.*)>>>/cpu::launch(\1, \2)/' $< | \
	$(CXX) -std=c++17 -Wall -Wextra -Werror -pthread -Icgo -I$(<D) -Itests/ringkernel/cpu -o $@ -x c++ -
RING_NVCC = $(or $(NVCC),"$$(scripts/fetch.sh nvcc)/env/bin/nvcc") -std=c++17 -Icgo -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror
# Later GPUs compile the PTX.
RING_ARCHS := -gencode arch=compute_80,code=sm_80 -gencode 'arch=compute_90,code=[sm_90,compute_90]'

.PHONY: cuda-check cxx-setup

test: build/ring/cpu/kernels.so
test e2e: build/ring/cpu/echo

cxx-setup: setup
	@scripts/setup.sh packages g++:g++

build/ring/cpu/kernels.so: tests/ringkernel/kernels.cu $(RING_SOURCES) $(RING_SHIM) | cxx-setup
	@mkdir -p $(@D)
	$(RING_CXX) -fPIC -shared

build/ring/cpu/echo: examples/ring/echo.cu $(RING_SOURCES) $(RING_SHIM) | cxx-setup build/libpeerlane.so
	@mkdir -p $(@D)
	$(RING_CXX) -Lbuild -lpeerlane '-Wl,-rpath,$$ORIGIN/../..'

build/ring/gpu/kernels.so: tests/ringkernel/kernels.cu $(RING_SOURCES) | cxx-setup
	@mkdir -p $(@D)
	$(RING_NVCC) $(RING_ARCHS) -Xcompiler -fPIC -shared -o $@ $<

# nvcc's own shell would take $ORIGIN out of an argument.
build/ring/gpu/echo: examples/ring/echo.cu $(RING_SOURCES) | cxx-setup build/libpeerlane.so
	@mkdir -p $(@D)
	LD_RUN_PATH='$$ORIGIN/../..' $(RING_NVCC) $(RING_ARCHS) -o $@ $< -Lbuild -lpeerlane

build/ring/kernels.ptx: tests/ringkernel/kernels.cu $(RING_SOURCES) | cxx-setup
	@mkdir -p $(@D)
	$(RING_NVCC) -arch=compute_80 -ptx -o $@ $<

cuda-check: build/ring/gpu/kernels.so build/ring/gpu/echo build/ring/kernels.ptx
	awk -f tests/ringkernel/scopes.awk build/ring/kernels.ptx
