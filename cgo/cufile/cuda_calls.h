/* SPDX-License-Identifier: Apache-2.0 */
/* What cuda.c uses of the CUDA driver API. tests/abi/cufile_check.c holds it against cuda.h. */
#ifndef PEERLANE_CUFILE_CUDA_CALLS_H
#define PEERLANE_CUFILE_CUDA_CALLS_H

#define CUDA_CONSTANTS(X)                             \
	X(CUDA_ERROR_NOT_INITIALIZED, 3)              \
	X(CUDA_ERROR_NO_DEVICE, 100)                  \
	X(CUDA_ERROR_INVALID_CONTEXT, 201)            \
	X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)    \
	X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)          \
	X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)            \
	X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)          \
	X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)  \
	X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)        \
	X(CU_POINTER_ATTRIBUTE_MAPPING_SIZE, 18)      \
	X(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, 19)

#define CUDA_CALLS(X)                                                    \
	X(cuInit, (unsigned))                                            \
	X(cuDeviceGet, (int *, int))                                     \
	X(cuDeviceGetPCIBusId, (char *, int, int))                       \
	X(cuPointerGetAttribute, (void *, unsigned, unsigned long long)) \
	X(cuStreamGetCtx, (struct CUstream_st *, struct CUctx_st **))    \
	X(cuStreamIsCapturing, (struct CUstream_st *, unsigned *))       \
	X(cuStreamSynchronize, (struct CUstream_st *))                   \
	X(cuThreadExchangeStreamCaptureMode, (unsigned *))               \
	X(cuCtxGetDevice, (int *))                                       \
	X(cuCtxPushCurrent_v2, (struct CUctx_st *))                      \
	X(cuCtxPopCurrent_v2, (struct CUctx_st **))

/* Since CUDA 11.4 and 12.5. */
#define CUDA_OPTIONAL_CALLS(X)                             \
	X(cuDeviceGetUuid_v2, (struct CUuuid_st *, int))   \
	X(cuStreamGetCtx_v2, (struct CUstream_st *, struct CUctx_st **, struct CUgreenCtx_st **))

struct CUctx_st;
struct CUgreenCtx_st;
struct CUstream_st;
struct CUuuid_st;

#endif
