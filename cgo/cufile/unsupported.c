// SPDX-License-Identifier: Apache-2.0
/* Calls that exist so that every program links. They belong to NVIDIA's own implementation. */
#include "internal.h"

CUfileError_t cuFileExportPCIeTopology(const char *path)
{
	if (!path || !*path)
		return ANSWER(CU_FILE_INVALID_VALUE);
	report_failure("cuFileExportPCIeTopology is not supported; `peerlane topo` shows the topology");
	return ANSWER(CU_FILE_PLATFORM_NOT_SUPPORTED);
}

/* NVIDIA's library exports these, and its header does not declare them. */
#define REFUSE(name)                                           \
	CUfileError_t name(void)                               \
	{                                                      \
		report_failure(#name " is not supported");     \
		return ANSWER(CU_FILE_PLATFORM_NOT_SUPPORTED); \
	}

REFUSE(cuFileCopyGpu)
REFUSE(cuFileCopyGpuPosixIORetry)
REFUSE(cuFileCopyGpuWrap)
REFUSE(cuFileCopyGpuWrapPosixIORetry)
REFUSE(cuFileGpuWaitValue32)
REFUSE(cuFileInlineGpu)
REFUSE(cuFileSparseGpu)
REFUSE(cuFileStreamHandleInline)
REFUSE(cuFileStreamHandleSparse)
REFUSE(cuFileStreamWaitValue32)
