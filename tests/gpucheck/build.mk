# make gpu-check-dir         build/gpu-check and build/gpu-check.tar.xz, either of which runs on a machine that has a GPU and no Go
# make gpu-check             run it on the directories in PEERLANE_TEST_DIRS; builds it first where there is Go
# make gpu-check-rehearsal   run it against the stand-in GPU, with no Go

.PHONY: gpu-check gpu-check-dir gpu-check-rehearsal

GPU_CHECK_KERNELS := $(if $(NVCC)$(shell command -v micromamba),cuda-check)

gpu-check-dir: build/peerlane python build/cufile/libcufile.so capi-programs cufile-tests build/safetensors \
		build/peers/gpupeer $(GPU_CHECK_KERNELS)
	@tests/gpucheck/bundle.sh build/gpu-check.tar.xz $(GPU_CHECK_KERNELS)

gpu-check: $(call if_go,gpu-check-dir)
	@tests/gpucheck/run.sh $(GPU_CHECK_FLAGS)

gpu-check-rehearsal: gpu-check-dir
	@tests/gpucheck/rehearse.sh $(GPU_CHECK_FLAGS)
