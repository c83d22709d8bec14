/* Compiles only if cgo/cufile/cuda_calls.h agrees with NVIDIA's cuda.h. */
#include <cuda.h>

#include "cuda_calls.h"

#define SAME_VALUE(name, value) _Static_assert((long)(name) == (value), #name);
CUDA_CONSTANTS(SAME_VALUE)

#define TEXT(name) #name
#define SAME_CALL(name, parameters)                                                                 \
	_Static_assert(__builtin_types_compatible_p(__typeof__(name), unsigned parameters), #name); \
	_Static_assert(sizeof(#name) == sizeof(TEXT(name)), #name " has a newer symbol");
CUDA_CALLS(SAME_CALL)
CUDA_OPTIONAL_CALLS(SAME_CALL)
