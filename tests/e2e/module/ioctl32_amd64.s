//go:build e2e

#include "textflag.h"

#define SYS_IOCTL_386 54

TEXT ·ioctl32(SB), NOSPLIT, $0-28
	MOVL $SYS_IOCTL_386, AX
	MOVQ fd+0(FP), BX
	MOVQ request+8(FP), CX
	MOVQ argument+16(FP), DX
	INT  $0x80
	MOVL AX, ret+24(FP)
	RET
