.PHONY: matrix

SUITE_FLAGS = -iommu '$(IOMMU)' $(if $(filter 1,$(DEBUG)),-debug) $(if $(filter 1,$(RACE)),-race)

matrix: SUITE_FLAGS += -matrix
matrix: e2e
