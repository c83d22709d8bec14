// SPDX-License-Identifier: GPL-2.0
/*
 * User mappings of windows.
 *
 * A VMA holds its file open, and a forgotten one must not keep GPU memory
 * pinned. So VMAs get a second file, the pin's backing file, and closing the
 * descriptor empties them. That file's count follows every split, mremap and
 * fork, and keeps struct pl_pin and this module in place for the last VMA.
 */
#include "peerlane.h"

#include <linux/anon_inodes.h>
#include <linux/module.h>
#include <linux/pagemap.h>
#include <linux/sched/signal.h>

/*
 * Pages are inserted with the VMA's protection and PAT is never consulted, so
 * the VMA takes each block's type in turn. mprotect keeps an entry's type.
 * The caller holds map_lock.
 */
static void use_cache_type(struct vm_area_struct *vma, const struct pl_block *block)
{
	WRITE_ONCE(vma->vm_page_prot, pl_cache_prot(vma->vm_page_prot, block->cache));
}

/* mmap inserts every page, so this runs only after MADV_DONTNEED or close. */
static vm_fault_t window_fault(struct vm_fault *vmf)
{
	struct pl_pin *pin = vmf->vma->vm_file->private_data;
	u64 offset = (u64)vmf->pgoff << PAGE_SHIFT;
	const struct pl_block *block;
	int err = -EFAULT;

	/* No page can replace userfaultfd's marker, and a system call would retry for ever. */
	if (!pte_none(vmf->orig_pte))
		return VM_FAULT_SIGBUS;
	mutex_lock(&pin->map_lock);
	block = pin->draining ? NULL : pl_windows_find(pin, offset);
	if (block) {
		use_cache_type(vmf->vma, block);
		err = vm_insert_page(vmf->vma, vmf->address & PAGE_MASK,
				     pl_block_page(block, (offset - block->offset) >> PAGE_SHIFT));
	}
	mutex_unlock(&pin->map_lock);
	/* EBUSY: another thread was first. */
	return !err || err == -EBUSY ? VM_FAULT_NOPAGE : vmf_error(err);
}

static const struct vm_operations_struct window_vm_ops = {
	.fault = window_fault,
};

/* On failure the kernel removes what has been inserted. */
static int insert_blocks(struct pl_pin *pin, struct vm_area_struct *vma, struct page **pages)
{
	u64 offset = (u64)vma->vm_pgoff << PAGE_SHIFT;
	unsigned long address = vma->vm_start;

	while (address < vma->vm_end) {
		const struct pl_block *block = pl_windows_find(pin, offset);
		unsigned long first, count, left, i;
		int err;

		if (!block)
			return -ENXIO;
		first = (offset - block->offset) >> PAGE_SHIFT;
		count = min_t(unsigned long, PL_BLOCK_PAGES - first,
			      (vma->vm_end - address) >> PAGE_SHIFT);
		for (i = 0; i < count; i++)
			pages[i] = pl_block_page(block, first + i);
		use_cache_type(vma, block);
		left = count;
		err = vm_insert_pages(vma, address, pages, &left);
		/* Within the VMA, EFAULT means that there was no memory for a page table. */
		if (err)
			return err == -EFAULT ? -ENOMEM : err;
		if (fatal_signal_pending(current))
			return -EINTR;
		address += count << PAGE_SHIFT;
		offset += count << PAGE_SHIFT;
		cond_resched();
	}
	return 0;
}

/* The caller holds the descriptor's file, so the pin is live throughout. */
int pl_mapping_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct pl_pin *pin = file->private_data;
	struct page **pages;
	int err;

	/* A private mapping would copy written pages into RAM. */
	if (!(vma->vm_flags & VM_SHARED))
		return -EINVAL;
	if (vma->vm_flags & VM_EXEC)
		return -EPERM;
	if (vma->vm_pgoff >= pin->length >> PAGE_SHIFT)
		return -ENXIO;
	pages = kmalloc_array(PL_BLOCK_PAGES, sizeof(*pages), GFP_KERNEL);
	if (!pages)
		return -ENOMEM;

	/* Not VM_IO or VM_PFNMAP: get_user_pages refuses those. */
	pl_vm_flags_mod(vma, VM_MIXEDMAP | VM_DONTCOPY | VM_DONTEXPAND | VM_DONTDUMP, VM_MAYEXEC);
	mutex_lock(&pin->map_lock);
	err = insert_blocks(pin, vma, pages);
	mutex_unlock(&pin->map_lock);
	kfree(pages);
	if (err)
		return err;
	vma->vm_ops = &window_vm_ops;
	vma_set_file(vma, pin->backing);
	return 0;
}

/* Starts the drain: after this, only those who already hold a page can use it. */
void pl_mapping_revoke(struct pl_pin *pin)
{
	mutex_lock(&pin->map_lock);
	WRITE_ONCE(pin->draining, true);
	mutex_unlock(&pin->map_lock);
	unmap_mapping_range(&pin->mapping, 0, 0, 1);
}

static int backing_release(struct inode *inode, struct file *file)
{
	kfree(file->private_data);
	return 0;
}

static const struct file_operations backing_fops = {
	.owner = THIS_MODULE,
	.release = backing_release,
};

/* On success the pin is freed by fput(pin->backing). */
int pl_mapping_init(struct pl_pin *pin)
{
	pin->backing = anon_inode_getfile("[peerlane]", &backing_fops, pin, O_RDWR);
	if (IS_ERR(pin->backing))
		return PTR_ERR(pin->backing);
	mutex_init(&pin->map_lock);
	/* All anonymous files share one inode, and would share its list of VMAs. */
	address_space_init_once(&pin->mapping);
	pin->mapping.host = file_inode(pin->backing);
	pin->mapping.a_ops = &empty_aops;
	mapping_set_gfp_mask(&pin->mapping, GFP_KERNEL);
	pin->backing->f_mapping = &pin->mapping;
	return 0;
}
