// SPDX-License-Identifier: Apache-2.0
/* Registered buffers, and finding the one that holds a range. */
#include <stdlib.h>

#include "internal.h"

struct registration {
	uintptr_t base;
	size_t size;
	struct allocation allocation; /* at base, when it was registered */
	peerlane_buffer buffer;
	int gpu;
};

static void *by_base;
/*
 * Registrations may overlap, so the nearest one below an address need not be the
 * one that holds it. Within a class, of sizes below 2 << class and at least half
 * that, the search can stop after that distance.
 */
static void *by_class[64];
static uint64_t classes_used;

static int class_of(size_t size)
{
	return 63 - __builtin_clzll(size);
}

void buffers_forget(void)
{
	for (int class = 0; class < 64; class++)
		table_clear(&by_class[class], NULL);
	table_clear(&by_base, free);
	classes_used = 0;
}

static bool holds(const struct registration *r, uintptr_t address, size_t length)
{
	return address - r->base <= r->size && length <= r->size - (address - r->base);
}

/* Small ones come first: a large one around them is more likely to be left over from freed memory. */
static struct registration *holder_of(uintptr_t address, size_t length)
{
	for (uint64_t classes = classes_used; classes; classes &= classes - 1) {
		int class = __builtin_ctzll(classes);
		struct registration *r = table_at_or_below(&by_class[class], address);

		for (; r && (address - r->base) >> class < 2; r = table_at_or_below(&by_class[class], r->base - 1))
			if (holds(r, address, length))
				return r;
	}
	return NULL;
}

enum sameness { SAME, OTHER, UNKNOWN };

/* Memory that CUDA knows but gives no id may have been freed and allocated again unnoticed. */
static enum sameness compare(const struct allocation *then, const struct allocation *now)
{
	if (then->start != now->start || then->size != now->size || then->id != now->id)
		return OTHER;
	return now->start && !now->id ? UNKNOWN : SAME;
}

enum coverage buffer_find(struct transfer *t, uintptr_t address)
{
	struct registration *named, *holder;
	struct allocation then = { 0 }, now;

	driver_lock();
	if ((named = table_find(&by_base, (uintptr_t)t->base)))
		then = named->allocation;
	holder = named && holds(named, address, t->request.length) ? named : holder_of(address, t->request.length);
	if (holder) {
		t->request.buffer = holder->buffer;
		t->origin = holder->base;
		t->room = holder->size;
		t->gpu = holder->gpu;
	}
	driver_unlock();
	if (holder || !named)
		return holder ? REGISTERED : UNREGISTERED;
	/* The size of memory that has been freed says nothing about what lies there now. */
	now = cuda_allocation((uintptr_t)t->base);
	return compare(&then, &now) == SAME ? OVERRUN : UNREGISTERED;
}

int gpu_of(peerlane_buffer buffer)
{
	struct peerlane_buffer_info info;

	return peerlane_buffer_describe(buffer, &info) ? PEERLANE_HOST : info.gpu;
}

static void unlist(struct registration *r)
{
	int class = class_of(r->size);

	table_remove(&by_base, r);
	table_remove(&by_class[class], r);
	if (!by_class[class])
		classes_used &= ~(1ull << class);
}

static int list(struct registration *r, peerlane_manager manager)
{
	if (!driver_still_has(manager))
		return CU_FILE_DRIVER_NOT_INITIALIZED;
	if (table_find(&by_base, r->base))
		return CU_FILE_MEMORY_ALREADY_REGISTERED;
	if (!table_add(&by_base, r) || !table_add(&by_class[class_of(r->size)], r)) {
		unlist(r);
		return CU_FILE_NOMEM_ERROR;
	}
	classes_used |= 1ull << class_of(r->size);
	return CU_FILE_SUCCESS;
}

static void release(struct registration *r)
{
	statistics_registration(r->gpu, r->size, false);
	peerlane_buffer_close(r->buffer);
	free(r);
}

/* Drops a registration at base whose memory may have been freed, and with it the pin. Fails if it is live. */
static int make_way(uintptr_t base, const struct allocation *allocation)
{
	struct registration *before;
	bool stale;

	driver_lock();
	before = table_find(&by_base, base);
	if ((stale = before && compare(&before->allocation, allocation) != SAME))
		unlist(before);
	driver_unlock();
	if (stale)
		release(before);
	return before && !stale ? CU_FILE_MEMORY_ALREADY_REGISTERED : CU_FILE_SUCCESS;
}

static int add(const void *base, size_t size)
{
	struct allocation allocation = cuda_allocation((uintptr_t)base);
	struct registration *r;
	peerlane_manager manager;
	int status, code = driver_manager(&manager) ?: make_way((uintptr_t)base, &allocation);

	if (code)
		return code;
	if (!(r = malloc(sizeof(*r))))
		return CU_FILE_NOMEM_ERROR;
	*r = (struct registration){ .base = (uintptr_t)base, .size = size, .allocation = allocation };
	if ((status = peerlane_buffer_register(manager, (void *)base, size, &r->buffer))) {
		free(r);
		code = report_status("cuFileBufRegister", status);
		return status == PEERLANE_ERR_INVALID ? CU_FILE_CUDA_POINTER_RANGE_ERROR : code;
	}
	r->gpu = gpu_of(r->buffer);
	statistics_registration(r->gpu, size, true);
	driver_lock();
	code = list(r, manager);
	driver_unlock();
	if (code)
		release(r);
	return code;
}

/* The flags ask for registration with RDMA file systems' user-space clients, which are not supported. */
CUfileError_t cuFileBufRegister(const void *base, size_t size, int flags)
{
	int code = base && size ? add(base, size) : CU_FILE_INVALID_VALUE;

	(void)flags;
	COUNT(buf_register_ops, !code);
	return ANSWER(code);
}

CUfileError_t cuFileBufDeregister(const void *base)
{
	struct registration *r;

	REQUIRE(base);
	driver_lock();
	if ((r = table_find(&by_base, (uintptr_t)base)))
		unlist(r);
	driver_unlock();
	COUNT(buf_deregister_ops, r);
	if (!r)
		return ANSWER(CU_FILE_MEMORY_NOT_REGISTERED);
	release(r);
	return ANSWER(CU_FILE_SUCCESS);
}
