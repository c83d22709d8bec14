"""Lays a rank's items out in one data file, and writes them.

A write starts after the earlier work of its tensor's current stream, which includes any copy made here. The batch
holds the tensor until no device reads it any more, so PyTorch's allocator cannot hand its memory on too soon.
"""

import functools
import io
from collections import deque
from collections.abc import Iterator

import torch

from .._batch import Batch, Request, Transfer
from .._file import File
from .._memory import await_copies, require_memory
from ..safetensors._load import bytes_of
from ._archive import frame, is_plain

_BLOCK = 4096
# A smaller tensor is not worth a transfer of its own, and is gathered with the frames in host memory.
_SMALL = 64 << 10
# The most that is gathered, or copied to make it contiguous, for one write.
_PIECE = 8 << 20
# A planner may allocate each tensor that it is asked for, so what is in flight has a limit even where nothing is copied.
_AHEAD, _AHEAD_OF_A_COPY = 512 << 20, 32 << 20


class Packer:
    """Appends to a file. The writes are complete once `flush` has been called and the batch's block has ended."""

    def __init__(self, file: File, batch: Batch) -> None:
        self._file, self._batch = file, batch
        self._frame = functools.cache(frame)
        self._gathered = bytearray()
        self._submitted = self._ahead = 0
        self._flying: deque[tuple[Transfer, int]] = deque()

    def add(self, data: torch.Tensor | io.BytesIO) -> tuple[int, int]:
        """Returns the item's offset and length."""
        if len(self._gathered) >= _PIECE:
            self.flush()
        start = self._end()
        if isinstance(data, io.BytesIO):
            self._gathered += data.getbuffer()
        elif is_plain(tensor := data.detach()):
            start = self._add_plain(tensor)
        else:
            torch.save(tensor.to("cpu", copy=True), archive := io.BytesIO())
            self._gathered += archive.getbuffer()
        return start, self._end() - start

    def flush(self) -> None:
        gathered, self._gathered = self._gathered, bytearray()
        self._wait(_AHEAD_OF_A_COPY if len(gathered) >= _SMALL else _AHEAD)
        self._write(gathered, len(gathered))

    def _add_plain(self, tensor: torch.Tensor) -> int:
        require_memory(tensor)
        await_copies(tensor)
        head, tail = self._frame(tensor.dtype, tensor.shape)
        if tensor.nbytes < _SMALL:
            start, on_host = self._end(), tensor.cpu().contiguous()
            self._gathered += head
            self._gathered += bytes_of(on_host)
        else:
            # The tensor's bytes start on a block, so that they need not pass through the page cache.
            self._gathered += bytes(-(self._end() + len(head)) % _BLOCK)
            start = self._end()
            self._gathered += head
            self.flush()
            self._write_tensor(tensor)
        self._gathered += tail
        return start

    def _write_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.is_contiguous() and (tensor.is_cuda or tensor.is_cpu):
            self._write(tensor, tensor.nbytes)
            return
        for piece in _pieces(tensor):
            self._wait(_AHEAD_OF_A_COPY)
            self._write((piece if piece.is_cuda else piece.cpu()).contiguous(), piece.nbytes)

    def _end(self) -> int:
        return self._submitted + len(self._gathered)

    def _write(self, memory: object, size: int) -> None:
        self._flying.append((self._batch.write([Request(self._file, memory, self._submitted)]), size))
        self._submitted += size
        self._ahead += size

    def _wait(self, limit: int) -> None:
        while self._ahead > limit:
            transfer, size = self._flying.popleft()
            transfer.result()
            self._ahead -= size


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Cuts a tensor into views of bounded size that follow each other in row-major order."""
    if tensor.nbytes <= _PIECE:
        yield tensor
    else:
        for half in tensor.chunk(2, next(i for i, size in enumerate(tensor.shape) if size > 1)):
            yield from _pieces(half)
