.PHONY: matrix

SUITE_FLAGS = -iommu '$(IOMMU)' $(if $(filter 1,$(DEBUG)),-debug)

matrix: SUITE_FLAGS += -matrix
matrix: e2e
