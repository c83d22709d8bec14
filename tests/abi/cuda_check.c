/* Compiles only if gpu/cuda_api.h agrees with NVIDIA's cuda.h. */
#include <cuda.h>

#include "cuda_api.h"

#define SAME_VALUE(name, value) _Static_assert((long)(name) == (value), #name);
PL_CONSTANTS(SAME_VALUE)

/*
 * cuda.h maps an outdated name to its successor with a macro, so a name that
 * changes on expansion is not the symbol that programs link with today.
 */
#define TEXT(name) #name
#define SAME_CALL(name, parameters) \
	_Static_assert(__builtin_types_compatible_p(__typeof__(name), pl_result parameters), #name); \
	_Static_assert(sizeof(#name) == sizeof(TEXT(name)), #name " has a newer symbol");
PL_REQUIRED_CALLS(SAME_CALL)
PL_OPTIONAL_CALLS(SAME_CALL)

_Static_assert(__builtin_types_compatible_p(pl_pointer, CUdeviceptr), "CUdeviceptr");
_Static_assert(sizeof(CUmemorytype) == sizeof(unsigned), "CUmemorytype");
_Static_assert(sizeof(CUmemcpyAttributes) == sizeof(struct pl_copy_attributes), "CUmemcpyAttributes");
_Static_assert(offsetof(CUmemcpyAttributes, srcAccessOrder) == offsetof(struct pl_copy_attributes, source_order), "srcAccessOrder");
