"""One open safetensors file."""

import os
import stat

from .. import File, adopt
from ._format import Entry, SafetensorError, parse


class Shard:
    """Its header is read without the library, so a process that has only listed tensors may still fork."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._adopted: dict[None, File] = {}
        # Opening a pipe would wait for its other end.
        self._plain = open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
        try:
            descriptor = self._plain.fileno()
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise SafetensorError(f"{path}: not a regular file")
            os.set_blocking(descriptor, True)
            # Reading ahead would fetch tensors that nobody wants, or that a direct read fetches again.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            self.volume = status.st_dev
            header = parse(path, status.st_size, lambda length, offset: os.pread(descriptor, length, offset))
            self.entries, self.metadata, self.data_at = header
        except BaseException:
            self._plain.close()
            raise

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise SafetensorError(f"{self.path}: there is no tensor {name!r}")
        return self.entries[name]

    def file(self) -> File:
        """The very file whose header was read, even if its name has since passed to another."""
        if self._plain.closed:
            raise SafetensorError(f"{self.path}: the file is closed")
        return self._adopted.get(None) or self._adopted.setdefault(None, adopt(self._plain.fileno()))

    def close(self) -> None:
        self._plain.close()
        for file in self._adopted.values():
            file.close()

    def __del__(self) -> None:
        # Like the library's, a file need not be closed.
        if hasattr(self, "_plain"):
            self._plain.close()
