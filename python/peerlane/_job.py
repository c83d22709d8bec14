"""Turns ranges of files and memory into the library's requests."""

import ctypes
from array import array
from bisect import bisect_right
from collections.abc import Callable

from . import _library as c
from ._errors import check
from ._manager import manager
from ._memory import Place

# A file's handle, an offset in the file, an address, and a length above zero.
Range = tuple[int, int, int, int]

# CUDA maps memory in units of at least this, so none can be unmapped between ranges that are closer.
_NEAR = 2 << 20


class Job:
    """Ranges to be moved in one direction by one call, and the objects whose memory and files they are."""

    def __init__(self, op: int, stream: int = 0) -> None:
        """With a stream, the job is a part of it."""
        self.op, self.stream = op, stream
        self.ranges: dict[Place, list[Range]] = {}
        self.owners: list[object] = []

    def add(self, place: Place, ranges: list[Range], owner: object) -> None:
        self.owners.append(owner)
        self.ranges.setdefault(place, []).extend(ranges)

    def start(self, tag: int, call: Callable[[bytes, int], int]) -> int:
        """Passes the requests and their number to a call, and returns that number."""
        wrapped: list[int] = []
        try:
            extents: list[array[int]] = []
            requests: list[bytes] = []
            flags = c.IN_STREAM if self.stream else 0
            for place, ranges in self.ranges.items():
                for file, offset, buffer, run in _runs(ranges, *_buffers(place, ranges, wrapped)):
                    if len(run) == 2:
                        start, length, pointer, count = run[0], run[1], 0, 0
                    else:
                        extents.append(array("Q", run))
                        start, length, pointer, count = 0, 0, extents[-1].buffer_info()[0], len(run) // 2
                    requests.append(
                        c.REQUEST.pack(file, offset, buffer, start, length, self.stream or place.stream, tag, self.op, flags, pointer, count)
                    )
            if len(requests) > c.MAX_REQUESTS:
                raise ValueError(f"{len(requests)} separate ranges are more than the {c.MAX_REQUESTS} that one call takes")
            check(call(b"".join(requests), len(requests)))
            return len(requests)
        finally:
            # Transfers under way keep what they need of their buffers.
            for buffer in wrapped:
                c.library.peerlane_buffer_close(buffer)


def _buffers(place: Place, ranges: list[Range], wrapped: list[int]) -> tuple[list[int], list[int]]:
    """Returns the addresses, ascending, and the handles of buffers that hold the ranges.

    The library merges neighbours in a file only within one buffer, so neighbours in memory are given one.
    """
    if place.buffer:
        return [int(place.kind)], [place.buffer]
    spans: list[list[int]] = []
    for address, length in sorted([r[2:] for r in ranges]):
        if spans and address < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], address + length)
        else:
            spans.append([address, address + length])
    starts: list[int] = []
    known, first = len(wrapped), 0
    for i in range(1, len(spans) + 1):
        if i == len(spans) or spans[i][0] - spans[i - 1][1] >= _NEAR:
            _wrap(spans[first:i], starts, wrapped)
            first = i
    return starts, wrapped[known:]


def _wrap(spans: list[list[int]], starts: list[int], wrapped: list[int]) -> None:
    handle = ctypes.c_uint64()
    status = c.library.peerlane_buffer_wrap(manager(), spans[0][0], spans[-1][1] - spans[0][0], handle)
    if status == c.ERR_INVALID and len(spans) > 1:  # they lie in several of CUDA's allocations
        _wrap(spans[: len(spans) // 2], starts, wrapped)
        _wrap(spans[len(spans) // 2 :], starts, wrapped)
    else:
        check(status)
        wrapped.append(handle.value)
        starts.append(spans[0][0])


def _runs(ranges: list[Range], starts: list[int], buffers: list[int]) -> list[tuple[int, int, int, list[int]]]:
    """Joins ranges that follow each other in a file and share a buffer. A run lists offsets in that, and lengths."""
    runs = []
    run: list[int] = []
    last_file = last_end = last_buffer = -1
    for file, offset, address, length in ranges:
        i = bisect_right(starts, address) - 1
        if offset != last_end or i != last_buffer or file != last_file or len(run) == 2 * c.MAX_EXTENTS:
            run, last_file, last_buffer = [], file, i
            runs.append((file, offset, buffers[i], run))
        run += address - starts[i], length
        last_end = offset + length
    return runs
