// SPDX-License-Identifier: GPL-2.0
/*
 * Allocations, and where their pages lie. Every search starts at the bottom of
 * the BAR, so memory that was just given back goes to the next owner.
 */
#include <linux/bitmap.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "driver.h"

static LIST_HEAD(allocations);

static bool is_free(const struct gpu *gpu, u32 first, u32 count)
{
	return first + count <= gpu->pages &&
	       find_next_bit(gpu->used, first + count, first) == first + count;
}

static bool choose_run(const struct gpu *gpu, u32 *pages, u32 count, u32 skew)
{
	u32 first, i;

	for (first = skew; first < gpu->pages; first += BLOCK_PAGES) {
		if (!is_free(gpu, first, count))
			continue;
		for (i = 0; i < count; i++)
			pages[i] = first + i;
		return true;
	}
	return false;
}

/* Takes even units before odd ones, and lays them out backwards. */
static bool choose_units(const struct gpu *gpu, u32 *pages, u32 count, u32 unit)
{
	u32 odd, first, i;

	for (odd = 0; odd < 2; odd++) {
		for (first = odd * unit; count && first < gpu->pages; first += 2 * unit) {
			if (!is_free(gpu, first, unit))
				continue;
			count -= unit;
			for (i = 0; i < unit; i++)
				pages[count + i] = first + i;
		}
	}
	return !count;
}

static bool choose(const struct gpu *gpu, u32 *pages, u32 count, enum layout layout)
{
	switch (layout) {
	case CONTIGUOUS:
		/* A real GPU does not run out of memory by fragmentation. */
		return choose_run(gpu, pages, count, 0) ||
		       choose_units(gpu, pages, count, BLOCK_PAGES);
	case SCATTERED:
		return choose_units(gpu, pages, count, BLOCK_PAGES);
	case MISALIGNED:
		return choose_run(gpu, pages, count, 1);
	default:
		return choose_units(gpu, pages, count, 1);
	}
}

u32 *standin_pages_take(struct gpu *gpu, u32 count, enum layout layout)
{
	u32 *pages = kvmalloc_array(count, sizeof(*pages), GFP_KERNEL);
	u32 i;

	if (!pages || !choose(gpu, pages, count, layout)) {
		kvfree(pages);
		return NULL;
	}
	for (i = 0; i < count; i++)
		__set_bit(pages[i], gpu->used);
	return pages;
}

void standin_pages_give(struct gpu *gpu, u32 *pages, u32 count)
{
	u32 i;

	for (i = 0; i < count; i++)
		__clear_bit(pages[i], gpu->used);
	kvfree(pages);
}

struct allocation *standin_allocate(struct file *owner, struct gpu *gpu, u32 count, bool pinnable)
{
	static u64 last_id;
	struct allocation *a = kzalloc(sizeof(*a), GFP_KERNEL);

	if (!a)
		return NULL;
	a->pages = standin_pages_take(gpu, count, READ_ONCE(standin_knobs.layout));
	if (!a->pages) {
		kfree(a);
		return NULL;
	}
	a->gpu = gpu;
	a->owner = owner;
	a->tgid = current->tgid;
	a->id = ++last_id;
	a->pinnable = pinnable;
	a->count = count;
	list_add(&a->link, &allocations);
	standin_counts.allocations++;
	return a;
}

struct allocation *standin_find_id(struct file *owner, u64 id)
{
	struct allocation *a;

	list_for_each_entry(a, &allocations, link)
		if (a->owner == owner && a->id == id)
			return a;
	return NULL;
}

/* The calling process's one pinnable allocation that holds the whole range. */
struct allocation *standin_find_range(u64 address, u64 length)
{
	struct allocation *a;

	list_for_each_entry(a, &allocations, link) {
		u64 size = a->count * STANDIN_PAGE, offset = address - a->address;

		if (a->address && a->pinnable && a->tgid == current->tgid &&
		    offset < size && length <= size - offset)
			return a;
	}
	return NULL;
}

/* Gives back whatever nobody needs any more. */
void standin_reap(struct allocation *a)
{
	if (a->pins)
		return;
	if (a->decoy)
		standin_pages_give(a->gpu, a->decoy, a->count);
	a->decoy = NULL;
	if (a->owner)
		return;
	standin_pages_give(a->gpu, a->pages, a->count);
	standin_counts.allocations--;
	list_del(&a->link);
	kfree(a);
}

void standin_free(struct allocation *a)
{
	a->owner = NULL;
	a->address = 0;
	standin_reap(a);
}

void standin_free_all(struct file *owner)
{
	struct allocation *a, *next;

	list_for_each_entry_safe(a, next, &allocations, link)
		if (a->owner == owner)
			standin_free(a);
}
