"""Gives new tensors in host memory their pages before a read, since faulting them in one by one takes longer than the read."""

import ctypes
import mmap

# Smaller tensors are left to the threads that fill them, because making them keeps this one busy.
POPULATE_FROM = 256 << 10

_POPULATE_WRITE = 23
_HUGE_FROM = 4 << 20
# Advice splits a mapping for good, and Linux allows a process 65,530 by default.
_MAX_MAPPINGS = 32_000
_COUNT_EVERY = 1000

_libc = ctypes.CDLL(None)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("madvise", _libc))
_advised, _crowded = 0, False


def populate(ranges: list[tuple[int, int]]) -> None:
    """Takes addresses and lengths. It changes no byte, and touches no other page. A kernel that refuses costs only time."""
    begin = end = 0
    for address, length in sorted(ranges):
        if address >= end + mmap.PAGESIZE:
            _populate(begin, end)
            begin = address & -mmap.PAGESIZE
        end = (address + length + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
    _populate(begin, end)


def trim() -> None:
    """Gives back the pages of freed tensors. malloc would keep several times as many as it uses again."""
    _libc.malloc_trim(0)


def _populate(begin: int, end: int) -> None:
    if end - begin >= _HUGE_FROM and _may_add_mapping():
        _madvise(begin, end - begin, mmap.MADV_HUGEPAGE)
    if end:
        _madvise(begin, end - begin, _POPULATE_WRITE)


def _may_add_mapping() -> bool:
    global _advised, _crowded
    _advised += 1
    if _advised % _COUNT_EVERY == 0:
        with open("/proc/self/maps", "rb") as mappings:
            _crowded = sum(1 for _ in mappings) > _MAX_MAPPINGS
    return not _crowded
