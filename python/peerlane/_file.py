"""Files, and single transfers."""

import ctypes
import os
import weakref
from typing import Any, Literal

from ._batch import Request, job_of, run
from ._errors import check
from ._library import OP_READ, OP_WRITE, library
from ._manager import make
from ._result import Result

Path = str | os.PathLike[str]

_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC}


class File:
    """A regular file or a block device, from `open`, `create` or `adopt`. Any thread may use it."""

    def __init__(self, handle: int, name: str, unpublished: bool = False) -> None:
        self.name = name
        self._handle, self._unpublished, self._written = handle, unpublished, False
        self._close = weakref.finalize(self, library.peerlane_file_close, handle)
        # Exit handlers may still use a file. Only one that is to be discarded needs closing before the process ends.
        self._close.atexit = unpublished  # type: ignore[misc, unused-ignore]

    def read(self, memory: Any, offset: int = 0, *, partial: bool = False) -> Result:
        """Fills memory from an offset, after earlier GPU work. If the file ends first, that is an EOFError unless `partial`."""
        return run(job_of(OP_READ, [Request(self, memory, offset)]), partial)

    def write(self, memory: Any, offset: int | None = None) -> Result:
        """Writes all of memory at an offset, after earlier GPU work. Only the first write may leave that out, for 0."""
        if offset is None and self._written:
            raise ValueError(f"{self.name} has no position, so a second write needs an offset")
        result = run(job_of(OP_WRITE, [Request(self, memory, offset or 0)]))
        self._written = True
        return result

    def size(self) -> int:
        size = ctypes.c_uint64()
        check(library.peerlane_file_size(self._use(), size))
        return size.value

    def sync(self) -> None:
        """Makes the writes that have completed durable."""
        check(library.peerlane_file_sync(self._use()))

    def publish(self) -> None:
        """Makes a file from `create` durable, and gives it its name. It fails if a write has."""
        check(library.peerlane_file_publish(self._use()))
        self._unpublished = False

    def close(self) -> None:
        """Transfers under way run to their end. A file from `create` that has not been published is discarded."""
        self._close()

    def __enter__(self) -> "File":  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if self._unpublished and kind is None:
                if not self._close.alive:
                    raise ValueError(f"{self.name} was closed before the end of its block, and so has been discarded")
                self.publish()
        finally:
            self.close()

    def _use(self) -> int:
        if not self._close.alive:
            raise ValueError(f"{self.name} is closed")
        return self._handle


def open(path: Path, mode: Literal["r", "r+", "w"] = "r") -> File:
    """Opens a file to read it, to change it, or emptied. To save a whole file, `create` is safer and faster."""
    if mode not in _FLAGS:
        raise ValueError(f"the mode is {mode!r}, not 'r', 'r+' or 'w'")
    return File(make(library.peerlane_file_open, _encode(path), _FLAGS[mode], 0o666), os.fspath(path))


def create(path: Path, permissions: int = 0o666) -> File:
    """Starts a file that appears whole and durable, when its `with` block ends without an exception, or not at all."""
    return File(make(library.peerlane_file_create, _encode(path), permissions), os.fspath(path), unpublished=True)


def adopt(descriptor: int) -> File:
    """Makes a file with the same access as a descriptor, which stays the caller's."""
    return File(make(library.peerlane_file_adopt, descriptor), f"descriptor {descriptor}")


def _encode(path: Path) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"{path!r} has a null byte")
    return encoded
