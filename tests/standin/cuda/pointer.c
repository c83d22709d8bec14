/* What a pointer belongs to. */
#include "state.h"

/* Writes exactly as many bytes as the attribute's type has. */
static CUresult describe(const struct buffer *buffer, CUpointer_attribute attribute, void *out)
{
	struct range range = buffer->kind == PIECE ? buffer->reservation->range : buffer->range;
	struct range mapping = buffer->vram ? (struct range){ buffer->vram->address, buffer->vram->size } : range;
	unsigned type = buffer->kind < HOST_ALLOCATED ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;

	REQUIRE(out, INVALID_VALUE);
	switch (attribute) {
	case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)out = buffer->ctx; break;
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)out = buffer->id ? type : 0; break;
	case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: *(unsigned *)out = buffer->sync_memops; break;
	case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)out = knobs.no_buffer_id ? 0 : buffer->id; break;
	case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)out = buffer->kind == MANAGED; break;
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)out = buffer->gpu; break;
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)out = range.base; break;
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)out = range.size; break;
	case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: *(CUdeviceptr *)out = mapping.base; break;
	case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *(size_t *)out = mapping.size; break;
	case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: *(unsigned long long *)out = buffer->vram ? buffer->vram->serial : 0; break;
	case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
		*(unsigned *)out = buffer->vram && buffer->vram->pinnable;
		break;
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address)
{
	ENTER();
	REQUIRE(buffer_at(address), INVALID_VALUE);
	return describe(buffer_at(address), attribute, out);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address)
{
	static const struct buffer unknown;

	ENTER();
	REQUIRE(count && attributes && out, INVALID_VALUE);
	for (unsigned i = 0; i < count; i++)
		TRY(describe(buffer_at(address) ?: &unknown, attributes[i], out[i]));
	return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
	struct buffer *buffer;

	ENTER();
	TRY(capture_check_unsafe());
	buffer = buffer_at(address);
	REQUIRE(buffer && value && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
	REQUIRE(buffer->kind != PIECE, NOT_SUPPORTED);
	buffer->sync_memops = *(const unsigned *)value;
	return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	struct buffer *buffer;

	ENTER_CONTEXT(ctx);
	buffer = buffer_at(address);
	REQUIRE(buffer, NOT_FOUND);
	if (base)
		*base = buffer->range.base;
	if (size)
		*size = buffer->range.size;
	return CUDA_SUCCESS;
}
