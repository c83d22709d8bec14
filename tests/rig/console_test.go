package main

import (
	"strings"
	"testing"
)

func TestKernelFaultFailsTheRun(t *testing.T) {
	chatter := strings.Repeat("[ 1.0] peerlane: loading out-of-tree module taints kernel.\r\n", 200)
	if err := judge(nil, chatter, "a remark by QEMU"); err != nil {
		t.Errorf("a clean run failed: %v", err)
	}
	for _, fault := range []string{
		"WARNING: CPU: 0 PID: 1 at mm/gup.c:1", "BUG: Bad page state", "Oops: 0002 [#1]", "kernel BUG at mm/slub.c:1!",
		"BUG kmalloc-64 (Tainted: G           OE     ): Poison overwritten", "BUG filp (Not tainted): Object already free",
		"pagealloc: memory corruption", "pagealloc: single bit error",
		"BUG: KASAN: slab-use-after-free in drain+0x1/0x2 [peerlane]", "INFO: trying to register non-static key.",
	} {
		if err := judge(nil, chatter+fault+"\r\n"+chatter, ""); err == nil || !strings.Contains(err.Error(), fault) {
			t.Errorf("%q was judged %v", fault, err)
		}
	}
}
