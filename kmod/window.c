// SPDX-License-Identifier: GPL-2.0
/*
 * Struct pages for a pin's BAR blocks. The kernel adds them 2 MiB at a time,
 * and rounding outwards would change the cache type of somebody else's memory,
 * so only whole, aligned blocks get them.
 */
#include "peerlane.h"

#include <linux/bsearch.h>
#include <linux/sched/signal.h>
#include <linux/sort.h>

/* A pagemap covers whole blocks, so one page answers for all. */
static bool has_pagemap(phys_addr_t block)
{
	struct dev_pagemap *pagemap = pl_get_dev_pagemap(PHYS_PFN(block));

	if (pagemap)
		put_dev_pagemap(pagemap);
	return pagemap;
}

static int add_block(struct pl_pin *pin, u64 offset, phys_addr_t address)
{
	enum pl_cache cache;
	int err;

	if (address + PEERLANE_BLOCK_SIZE - 1 > pl_last_mappable_address())
		return -ERANGE;
	/* memremap_pages checks only a range's two ends, and answers with a WARN. */
	if (has_pagemap(address)) {
		pin->gaps |= PEERLANE_GAP_PAGEMAP;
		return 0;
	}
	err = pl_cache_reserve(address, &cache);
	if (err)
		return err;
	if (cache == PL_CACHE_UNUSABLE) {
		pin->gaps |= PEERLANE_GAP_CACHE_TYPE;
		return 0;
	}
	pin->blocks[pin->nr_blocks++] =
		(struct pl_block){ .offset = offset, .address = address, .cache = cache };
	return 0;
}

static int find_blocks(struct pl_pin *pin)
{
	u64 offset = 0;
	size_t i;

	pin->blocks = kvcalloc(pin->length / PEERLANE_BLOCK_SIZE, sizeof(*pin->blocks), PL_GFP);
	if (!pin->blocks)
		return -ENOMEM;
	for (i = 0; i < pin->nr_extents; i++) {
		u64 start = pin->extents[i].bar.start, end = pin->extents[i].bar.last + 1;
		u64 address = ALIGN(start, PEERLANE_BLOCK_SIZE);

		if (!IS_ALIGNED(start | end, PEERLANE_BLOCK_SIZE))
			pin->gaps |= PEERLANE_GAP_UNALIGNED;
		for (; address + PEERLANE_BLOCK_SIZE <= end; address += PEERLANE_BLOCK_SIZE) {
			int err = add_block(pin, offset + (address - start), address);

			if (err)
				return err;
			if (fatal_signal_pending(current))
				return -EINTR;
			cond_resched();
		}
		offset += end - start;
		cond_resched();
	}
	return 0;
}

static int by_address(const void *a, const void *b)
{
	const struct pl_block *x = a, *y = b;

	return (x->address > y->address) - (x->address < y->address);
}

/*
 * Counts the ranges that sorted blocks form; stores them unless out is NULL.
 * A range has one cache type.
 */
static int merge_blocks(const struct pl_block *sorted, size_t nr_blocks, struct range *out)
{
	int count = 0;
	size_t i;

	for (i = 0; i < nr_blocks; i++) {
		if (!i || sorted[i].address != sorted[i - 1].address + PEERLANE_BLOCK_SIZE ||
		    sorted[i].cache != sorted[i - 1].cache) {
			if (out)
				out[count].start = sorted[i].address;
			count++;
		}
		if (out)
			out[count - 1].end = sorted[i].address + PEERLANE_BLOCK_SIZE - 1;
	}
	return count;
}

/*
 * Removing a range waits for RCU, so blocks are merged in BAR order: shuffled
 * neighbours still make one range.
 */
static struct dev_pagemap *describe_pagemap(const struct pl_pin *pin)
{
	struct pl_block *sorted = kvcalloc(pin->nr_blocks, sizeof(*sorted), PL_GFP);
	struct dev_pagemap *pagemap;
	int count;

	if (!sorted)
		return NULL;
	memcpy(sorted, pin->blocks, pin->nr_blocks * sizeof(*sorted));
	sort(sorted, pin->nr_blocks, sizeof(*sorted), by_address, NULL);
	count = merge_blocks(sorted, pin->nr_blocks, NULL);
	pagemap = kvzalloc(struct_size(pagemap, ranges, count), PL_GFP);
	if (pagemap) {
		pagemap->type = MEMORY_DEVICE_GENERIC;
		pagemap->nr_range = count;
		merge_blocks(sorted, pin->nr_blocks, pagemap->ranges);
	}
	kvfree(sorted);
	return pagemap;
}

/*
 * memremap_pages warns if it cannot allocate the struct pages, and does not
 * check its page tables at all. So keep well away from the end of memory.
 */
static bool memory_suffices(const struct pl_pin *pin)
{
	return si_mem_available() > (long)PHYS_PFN(pin->nr_blocks * PL_BLOCK_PAGES * sizeof(struct page) + SZ_64M);
}

static int add_pagemap(struct pl_pin *pin)
{
	struct dev_pagemap *pagemap = memory_suffices(pin) ? describe_pagemap(pin) : NULL;
	void *end_of_ram = high_memory;
	void *mapped;

	if (!pagemap)
		return -ENOMEM;
	/* On failure it removes the ranges that it had added. */
	mapped = memremap_pages(pagemap, dev_to_node(&pin->gpu->dev));
	if (IS_ERR(mapped)) {
		pr_err_ratelimited("%s: memremap_pages: %pe\n", pci_name(pin->gpu), mapped);
		kvfree(pagemap);
		return PTR_ERR(mapped) == -ENOMEM ? -ENOMEM : -EIO;
	}
	if (high_memory != end_of_ram)
		pr_warn_once("this kernel counts windows as RAM (it lacks commit 7170130e4c72); other devices may start using bounce buffers\n");
	pin->pagemap = pagemap;
	return 0;
}

/* The kernel touches a window through the direct map, as when it zeroes a hole. */
static bool direct_map_agrees(const struct pl_pin *pin)
{
	size_t i;

	for (i = 0; i < pin->nr_blocks; i++)
		if (pl_cache_of(__va(pin->blocks[i].address)) != pin->blocks[i].cache)
			return false;
	return true;
}

/* After a failure, too, the caller calls pl_windows_destroy. */
int pl_windows_create(struct pl_pin *pin)
{
	int err = find_blocks(pin);

	if (err || !pin->nr_blocks)
		return err;
	err = add_pagemap(pin);
	if (!err && !direct_map_agrees(pin)) {
		pl_windows_destroy(pin);
		pin->gaps |= PEERLANE_GAP_CACHE_TYPE;
	}
	return err;
}

/*
 * Reports whether every page of a draining pin is back at the one reference it
 * was born with; memunmap_pages does not check. The pin count alone would miss
 * plain references, such as a pipe's. With the mappings gone, nobody can take
 * an idle page again, so each call goes on where the last one stopped.
 */
bool pl_windows_idle(struct pl_pin *pin)
{
	for (; pin->idle_pages < pin->nr_blocks * PL_BLOCK_PAGES; pin->idle_pages++) {
		const struct pl_block *block = &pin->blocks[pin->idle_pages / PL_BLOCK_PAGES];
		size_t index = pin->idle_pages % PL_BLOCK_PAGES;

		if (page_ref_count(pl_block_page(block, index)) != 1)
			return false;
		if (!index)
			cond_resched();
	}
	return true;
}

void pl_windows_destroy(struct pl_pin *pin)
{
	if (pin->pagemap)
		memunmap_pages(pin->pagemap);
	kvfree(pin->pagemap);
	pin->pagemap = NULL;
	while (pin->nr_blocks) {
		pl_cache_release(pin->blocks[--pin->nr_blocks].address);
		cond_resched();
	}
	kvfree(pin->blocks);
	pin->blocks = NULL;
}

static int by_offset(const void *key, const void *element)
{
	const struct pl_block *block = element;
	u64 offset = *(const u64 *)key;

	if (offset < block->offset)
		return -1;
	return offset - block->offset >= PEERLANE_BLOCK_SIZE;
}

/* Returns the block that holds a pin offset, or NULL in a gap. */
const struct pl_block *pl_windows_find(const struct pl_pin *pin, u64 offset)
{
	return bsearch(&offset, pin->blocks, pin->nr_blocks, sizeof(*pin->blocks), by_offset);
}

int pl_windows_list(const struct pl_pin *pin, struct peerlane_windows *args)
{
	size_t i = 0;
	int err = 0;

	if (args->flags || pl_reserved_used(args))
		return -EINVAL;
	args->gaps = pin->gaps;
	args->array.count = 0;
	while (i < pin->nr_blocks && !err) {
		struct peerlane_window window = { .offset = pin->blocks[i].offset };

		for (; i < pin->nr_blocks && pin->blocks[i].offset == window.offset + window.length; i++)
			window.length += PEERLANE_BLOCK_SIZE;
		err = pl_array_append(&args->array, &window, sizeof(window));
	}
	return err;
}
