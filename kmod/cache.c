// SPDX-License-Identifier: GPL-2.0
/*
 * The cache type of BAR blocks. Every mapping of an address must have the same
 * type, and it must not be write-back, which memremap_pages asks for.
 */
#include "peerlane.h"

#ifdef CONFIG_X86_64

#include <linux/io.h>

#include <asm/memtype.h>

static unsigned long cache_bits(enum pl_cache cache)
{
	return cachemode2protval(cache == PL_CACHE_WC ? _PAGE_CACHE_MODE_WC :
							_PAGE_CACHE_MODE_UC_MINUS);
}

/* Reads the type of a kernel address from the page tables. */
enum pl_cache pl_cache_of(const void *address)
{
	unsigned int level;
	pte_t *entry = lookup_address((unsigned long)address, &level);
	pgprotval_t bits;

	if (!entry || !(pte_val(*entry) & _PAGE_PRESENT))
		return PL_CACHE_UNUSABLE;
	bits = pte_val(*entry);
	if (level != PG_LEVEL_4K)
		bits = protval_large_2_4k(bits);
	bits &= _PAGE_CACHE_MASK;
	if (bits == cache_bits(PL_CACHE_WC))
		return PL_CACHE_WC;
	if (bits == cache_bits(PL_CACHE_UC_MINUS))
		return PL_CACHE_UC_MINUS;
	return PL_CACHE_UNUSABLE;
}

/*
 * Fixes a block's type until pl_cache_release, and stores it. An unusable
 * block is left unreserved. Fails only for lack of memory.
 *
 * If another driver maps any part of the block, the reservation silently takes
 * that mapping's type, and PAT has no exported way to ask which. So one page is
 * mapped for a moment to see what it gets.
 */
int pl_cache_reserve(phys_addr_t block, enum pl_cache *cache)
{
	void __iomem *probe;
	int err;

	*cache = PL_CACHE_UNUSABLE;
	/* With PAT off a reservation succeeds and does nothing. */
	if (!pat_enabled())
		return 0;
	err = arch_io_reserve_memtype_wc(block, PEERLANE_BLOCK_SIZE);
	if (err)
		return err == -ENOMEM ? err : 0;
	/* Within the reservation it can meet no conflict. */
	probe = ioremap_wc(block, PAGE_SIZE);
	if (probe) {
		*cache = pl_cache_of((__force void *)probe);
		iounmap(probe);
	}
	if (*cache == PL_CACHE_UNUSABLE)
		pl_cache_release(block);
	return probe ? 0 : -ENOMEM;
}

void pl_cache_release(phys_addr_t block)
{
	arch_io_free_memtype_wc(block, PEERLANE_BLOCK_SIZE);
}

pgprot_t pl_cache_prot(pgprot_t prot, enum pl_cache cache)
{
	return __pgprot((pgprot_val(prot) & ~_PAGE_CACHE_MASK) | cache_bits(cache));
}

#else /* PIN is refused, and the module loads only so that INFO can say why. */

enum pl_cache pl_cache_of(const void *address)
{
	return PL_CACHE_UNUSABLE;
}

int pl_cache_reserve(phys_addr_t block, enum pl_cache *cache)
{
	*cache = PL_CACHE_UNUSABLE;
	return 0;
}

void pl_cache_release(phys_addr_t block)
{
}

pgprot_t pl_cache_prot(pgprot_t prot, enum pl_cache cache)
{
	return pgprot_noncached(prot);
}

#endif
