"""Open files that tensors are read from."""

import os
import stat

from .. import File, adopt
from ._format import Entry, SafetensorError, parse


class DataFile:
    """A regular file. The library gets it at the first transfer, so a process that has only read a header may still fork."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._adopted: dict[None, File] = {}
        # Opening a pipe would wait for its other end.
        self.plain = open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
        try:
            descriptor = self.plain.fileno()
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise SafetensorError(f"{path}: not a regular file")
            os.set_blocking(descriptor, True)
            # Reading ahead would fetch tensors that nobody wants, or that a direct read fetches again.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            self.volume, self.size = status.st_dev, status.st_size
        except BaseException:
            self.close()
            raise

    def file(self) -> File:
        """The very file that was opened, even if its name has since passed to another."""
        if self.plain.closed:
            raise SafetensorError(f"{self.path}: the file is closed")
        return self._adopted.get(None) or self._adopted.setdefault(None, adopt(self.plain.fileno()))

    def close(self) -> None:
        self.plain.close()
        for file in self._adopted.values():
            file.close()

    def __del__(self) -> None:
        # Like the library's, a file need not be closed.
        if hasattr(self, "plain"):
            self.plain.close()


class Shard(DataFile):
    """A safetensors file, whose header has been checked."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            header = parse(path, self.size, lambda length, offset: os.pread(self.plain.fileno(), length, offset))
            self.entries, self.metadata, self.data_at = header
        except BaseException:
            self.close()
            raise

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise SafetensorError(f"{self.path}: there is no tensor {name!r}")
        return self.entries[name]
