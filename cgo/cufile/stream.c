// SPDX-License-Identifier: Apache-2.0
/* Registered streams, whose flags say when their calls' arguments are read. */
#include <stdlib.h>

#include "internal.h"

#define KNOWN_FLAGS                                                                                            \
	(CU_FILE_STREAM_FIXED_BUF_OFFSET | CU_FILE_STREAM_FIXED_FILE_OFFSET | CU_FILE_STREAM_FIXED_FILE_SIZE | \
	 CU_FILE_STREAM_PAGE_ALIGNED_INPUTS)

struct stream {
	uintptr_t handle;
	unsigned flags;
};

static void *streams;

void streams_forget(void)
{
	table_clear(&streams, free);
}

/* A second registration replaces the first, whose stream may have been destroyed and its handle reused. */
CUfileError_t cuFileStreamRegister(CUstream stream, unsigned flags)
{
	peerlane_manager manager;
	struct stream *s;
	int code = flags & ~KNOWN_FLAGS ? CU_FILE_INVALID_VALUE : driver_manager(&manager);

	if (code)
		return ANSWER(code);
	driver_lock();
	if ((s = table_find(&streams, (uintptr_t)stream))) {
		s->flags = flags;
	} else {
		if ((s = malloc(sizeof(*s))))
			*s = (struct stream){ (uintptr_t)stream, flags };
		if (!s || !table_add(&streams, s)) {
			free(s);
			code = CU_FILE_NOMEM_ERROR;
		}
	}
	driver_unlock();
	return ANSWER(code);
}

CUfileError_t cuFileStreamDeregister(CUstream stream)
{
	struct stream *s;
	int code;

	driver_lock();
	if ((s = table_find(&streams, (uintptr_t)stream)))
		table_remove(&streams, s);
	driver_unlock();
	code = s ? CU_FILE_SUCCESS : CU_FILE_INVALID_VALUE;
	free(s);
	return ANSWER(code);
}

unsigned stream_flags(CUstream stream)
{
	struct stream *s;
	unsigned flags;

	driver_lock();
	s = table_find(&streams, (uintptr_t)stream);
	flags = s ? s->flags : 0;
	driver_unlock();
	return flags;
}
