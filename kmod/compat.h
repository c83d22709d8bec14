/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Every difference between kernels. Kbuild compiles this file once for each
 * PROBE_x, and defines HAVE_x in features.h if that succeeds.
 */
#ifndef PEERLANE_COMPAT_H
#define PEERLANE_COMPAT_H

#include <linux/memremap.h>
#include <linux/mm.h>

#ifndef PEERLANE_PROBE
#include "features.h"
#endif

#ifndef CONFIG_ZONE_DEVICE
#error "peerlane needs a kernel built with CONFIG_ZONE_DEVICE"
#endif

#ifndef CONFIG_INTERVAL_TREE
#error "peerlane needs a kernel built with CONFIG_INTERVAL_TREE"
#endif

#if !defined(PEERLANE_PROBE) || defined(PROBE_VM_FLAGS_MOD)
static inline void pl_vm_flags_mod(struct vm_area_struct *vma, vm_flags_t set, vm_flags_t clear)
{
#if defined(PEERLANE_PROBE) || defined(HAVE_VM_FLAGS_MOD)
	vm_flags_mod(vma, set, clear);
#else
	vma->vm_flags = (vma->vm_flags | set) & ~clear;
#endif
}
#endif

#if !defined(PEERLANE_PROBE) || defined(PROBE_GET_DEV_PAGEMAP_PFN)
static inline struct dev_pagemap *pl_get_dev_pagemap(unsigned long pfn)
{
#if defined(PEERLANE_PROBE) || defined(HAVE_GET_DEV_PAGEMAP_PFN)
	return get_dev_pagemap(pfn);
#else
	return get_dev_pagemap(pfn, NULL);
#endif
}
#endif

#endif
