//go:build e2e

package module

// ioctl32 makes the system call as a 32-bit program does. An error is a negative errno.
func ioctl32(fd, request, argument uintptr) int32
