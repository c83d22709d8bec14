# make gpu-check-dir   build/gpu-check, which runs on a machine that has a GPU and no Go
# make gpu-check       run it on the directories in PEERLANE_TEST_DIRS; builds it first where there is Go

.PHONY: gpu-check gpu-check-dir

GPU_CHECK_KERNELS := $(if $(NVCC)$(shell command -v micromamba),cuda-check)

gpu-check-dir: build/peerlane build/libpeerlane.so build/cufile/libcufile.so capi-programs cufile-tests build/safetensors $(GPU_CHECK_KERNELS)
	@tests/gpucheck/bundle.sh build/gpu-check $(GPU_CHECK_KERNELS)

gpu-check: $(if $(shell command -v go),gpu-check-dir)
	@test -x build/gpu-check/run || { echo "There is no Go here: copy build/gpu-check from a machine that has run make gpu-check-dir." >&2; exit 1; }
	@build/gpu-check/run -results build/gpu-check-results
