"""Transfers in flight, and the memory that must outlive them."""

import ctypes
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _library as c
from ._buffer import memory_of
from ._errors import CancelledError, check
from ._job import Job
from ._manager import make
from ._memory import stream_handle
from ._result import Result, Tally

if TYPE_CHECKING:
    from ._file import File

# The jobs that a device may be working on, by batch and tag. A job enters before it starts, and leaves after its last
# result or its batch's end. So an exception between any two steps can at worst keep memory, and never frees it early.
_in_flight: dict[int, dict[int, Job]] = {}

_RESULTS_AT_ONCE = 256
# A signal that another thread takes does not end a wait, and Python runs its handler only between calls.
_WAIT_NS = 100_000_000
# A lone range up to this size ends as soon as it could be cancelled, and needs no batch.
_SHORT = 16 << 20


class Request(NamedTuple):
    """Pairs a file, from `offset`, with `length` bytes of `memory` from its byte `start`: by default, all of it."""

    file: "File"
    memory: Any
    offset: int = 0
    start: int = 0
    length: int | None = None


class Transfer:
    """The requests of one call of `Batch.read` or `Batch.write`."""

    def __init__(self, batch: "Batch", tag: int) -> None:
        self._batch, self._tag, self._tally = batch, tag, Tally()
        self._left = -1

    def done(self) -> bool:
        """Whether `result` would not wait."""
        while self._left and self._batch._collect(0):
            pass
        return not self._left or self._batch.closed

    def result(self, *, partial: bool = False) -> Result:
        """Waits for all the requests, and raises the first failure. A file that ends early is one, unless `partial`."""
        while self._left:
            if self._batch.closed:
                self._batch._transfers.pop(self._tag, None)
                raise CancelledError("the batch was closed before this transfer had been waited for")
            self._batch._collect(_WAIT_NS)
        self._batch._transfers.pop(self._tag, None)
        return _conclude(self._tally, partial)


class Batch:
    """Keeps many requests in flight, in any order. It is for one thread at a time.

    It holds each request's memory until no device can touch that. An exception while it waits, such as Ctrl-C, closes it.
    """

    def __init__(self) -> None:
        self._handle = make(c.library.peerlane_batch_create, None)
        self._jobs = _in_flight[self._handle] = {}
        self._finalizer = weakref.finalize(self, _close, self._handle)
        self._transfers: dict[int, Transfer] = {}
        self._tags = itertools.count()
        self._results = ctypes.create_string_buffer(_RESULTS_AT_ONCE * c.RESULT.size)
        self.closed = False

    def read(self, requests: Iterable[Request], *, stream: Any = None) -> Transfer:
        """Starts reads after earlier GPU work or, with a CUDA stream, queues them in that like a kernel."""
        return self._submit(job_of(c.OP_READ, requests, stream))

    def write(self, requests: Iterable[Request], *, stream: Any = None) -> Transfer:
        """The same for writes."""
        return self._submit(job_of(c.OP_WRITE, requests, stream))

    def close(self) -> None:
        """Cancels what has not ended, and waits until no device is at work for the batch."""
        self._stop()
        self._transfers.clear()

    def __enter__(self) -> "Batch":  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Without an exception, first waits for the transfers that nobody has asked about, and raises their failures."""
        try:
            while kind is None and self._transfers:
                next(iter(self._transfers.values())).result()
        finally:
            self.close()

    def _stop(self) -> None:
        """Keeps the transfers, so that leaving the block still raises for those that this cancels."""
        self.closed = True
        _close(self._handle)
        self._finalizer.detach()

    def _submit(self, job: Job) -> Transfer:
        if self.closed:
            raise ValueError("the batch is closed")
        tag = next(self._tags)
        transfer = Transfer(self, tag)
        try:
            self._jobs[tag] = job
            transfer._left = job.start(tag, lambda requests, count: c.library.peerlane_batch_submit(self._handle, requests, count))
            self._transfers[tag] = transfer
        except BaseException:
            self._stop()  # there is no telling whether the job has started
            raise
        if not transfer._left:
            del self._jobs[tag]
        return transfer

    def _collect(self, timeout_ns: int) -> bool:
        if self.closed:
            return False
        try:
            count = ctypes.c_uint64()
            status = c.library.peerlane_batch_wait(self._handle, self._results, _RESULTS_AT_ONCE, count, timeout_ns)
            if status not in (c.ERR_TIMEOUT, c.ERR_INTERRUPTED):
                check(status)
            results = ctypes.string_at(self._results, count.value * c.RESULT.size)
            for i, fields in enumerate(c.RESULT.iter_unpack(results)):
                transfer = self._transfers[fields[0]]
                transfer._tally.add(fields, results, i * c.RESULT.size)
                transfer._left -= 1
                if not transfer._left:
                    del self._jobs[fields[0]]
            return bool(results)
        except BaseException:
            self._stop()  # results may have been lost
            raise


def _close(handle: int) -> None:
    # Only the call that has waited may let go. One that finds the handle gone might have overtaken it.
    if c.library.peerlane_batch_close(handle) == c.OK:
        _in_flight.pop(handle).clear()


def _conclude(tally: Tally, partial: bool) -> Result:
    result = tally.result()
    if tally.ended_early and not partial:
        raise EOFError(f"the file ends before the range does, after {result.bytes} bytes")
    return result


def job_of(op: int, requests: Iterable[Request], stream: Any = None) -> Job:
    job = Job(op, 0 if stream is None else stream_handle(stream))
    for file, source, offset, start, length in requests:
        memory = memory_of(source, job.stream)
        offset, start = operator.index(offset), operator.index(start)
        length = memory.size - start if length is None else operator.index(length)
        if start < 0 or length < 0 or start + length > memory.size:
            raise ValueError(f"{length} bytes from byte {start} are not within memory of {memory.size}")
        if not 0 <= offset < 1 << 63:
            raise ValueError(f"{offset} is not an offset in {file.name}")
        if op == c.OP_READ and not memory.writable:
            raise ValueError("the memory is read-only")
        if length:
            job.add(memory.place, [(file._use(), offset, memory.address + start, length)], (file, source, memory.owner))
    return job


def run(job: Job, partial: bool = False) -> Result:
    """Does a job to its end."""
    ranges = list(itertools.islice(itertools.chain(*job.ranges.values()), 2))
    if len(ranges) != 1 or ranges[0][3] > _SHORT:
        with Batch() as batch:
            return batch._submit(job).result(partial=partial)
    call = c.library.peerlane_read if job.op == c.OP_READ else c.library.peerlane_write
    tally, result = Tally(), ctypes.create_string_buffer(c.RESULT.size)
    job.start(0, lambda request, _: call(request, result))
    tally.add(c.RESULT.unpack(result), result.raw, 0)
    return _conclude(tally, partial)


def read(requests: Iterable[Request]) -> Result:
    """Reads many ranges at once, after earlier GPU work, and waits for them."""
    return run(job_of(c.OP_READ, requests))


def write(requests: Iterable[Request]) -> Result:
    """The same for writes."""
    return run(job_of(c.OP_WRITE, requests))
