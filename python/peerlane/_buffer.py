"""Memory that is pinned for the direct route."""

import weakref
from typing import Any

from ._library import library
from ._manager import make
from ._memory import Memory, describe


class Buffer:
    """Pins a tensor or array, so that drives can reach it with no copy. Pinning is slow: keep the buffer.

    It keeps the memory alive, so no allocator can hand that to another owner or free it while it is pinned.
    """

    def __init__(self, memory: Any) -> None:
        found = describe(memory)
        self.size = found.size
        self._handle = make(library.peerlane_buffer_register, found.address, found.size)
        self._close = weakref.finalize(self, _unpin, self._handle, found.owner)
        self._source, self._address = [memory], found.address

    def close(self) -> None:
        """Unpins the memory once the transfers under way have ended."""
        self._close()
        self._source.clear()

    def __enter__(self) -> "Buffer":  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unpin(handle: int, _owner: object) -> None:
    library.peerlane_buffer_close(handle)


def memory_of(source: Any, stream: int) -> Memory:
    if not isinstance(source, Buffer):
        return describe(source, stream)
    if not source._source:
        raise ValueError("the buffer is closed")
    # Asked again, because the stream that uses the memory may have changed.
    found = describe(source._source[0], stream)
    if (found.address, found.size) != (source._address, source.size):
        raise ValueError("the buffer's tensor has been given other memory since it was registered")
    return found._replace(place=found.place._replace(kind=found.address, buffer=source._handle))
