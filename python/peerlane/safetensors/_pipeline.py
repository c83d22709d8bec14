"""Reads tensors in steps, several of which are in flight. All loading goes through here, on every device.

Three things keep PyTorch's caching allocator and a drive out of each other's way:

- A block may still be in use by earlier kernels of the stream that it was allocated on. So a step is submitted after
  its tensors have been allocated, and waits for that stream.
- A step's job holds its tensors until no device can write to them, whatever exception comes.
- Nothing is pinned, so the allocator may give a block back to CUDA as soon as its tensor is gone.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeAlias

import torch

from .._batch import Batch, Transfer, run
from .._job import Job
from .._library import OP_READ
from .._memory import HOST, Place, place_of_device, place_of_tensor
from ._pages import POPULATE_FROM, populate, trim
from ._selection import MAX_BYTES, MAX_RANGES, MAX_SCRATCH, Part, Selection, parts
from ._shard import DataFile
from ._want import Want

# The read-ahead for tensors that are all kept. The steps in flight are still bounded.
UNBOUNDED = 1 << 62
_MAX_STEPS = 32
_MAX_SCRATCH_IN_FLIGHT = 4 * MAX_SCRATCH

Device: TypeAlias = str | int | torch.device
Loaded = deque[tuple[str, torch.Tensor]]


def to_device(device: Device) -> torch.device:
    """Settles which GPU "cuda" means."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" and device.index is None else device


class _Step:
    """Ranges of one file, and what is to be done once they have arrived."""

    def __init__(self, shard: DataFile) -> None:
        self.shard, self.job = shard, Job(OP_READ)
        self.file = shard.file()._use()
        self.transfer: Transfer | None = None
        self.bytes = self.ranges = self.scratch = 0
        self.to_populate: list[tuple[int, int]] = []
        self.copies: list[tuple[Part, torch.Tensor]] = []
        # The tensors that are whole after it, and their size.
        self.loaded: Loaded = deque()
        self.size = 0
        self.finished: list[DataFile] = []

    def add(self, place: Place, offsets: Sequence[int], length: int, memory: torch.Tensor) -> None:
        address, size = memory.data_ptr(), length * len(offsets)
        self.job.add(place, [(self.file, offset, address + i * length, length) for i, offset in enumerate(offsets)], memory)
        self.ranges += len(offsets)
        if size >= POPULATE_FROM and place is HOST:
            self.to_populate.append((address, size))

    def prepared(self) -> Job:
        populate(self.to_populate)
        return self.job


class Pipeline:
    def __init__(self, device: torch.device, read_ahead: int, advance: Callable[[int], None] | None = None) -> None:
        """New tensors go on `device`. Those that have not been handed out take at most `read_ahead` bytes, or are one."""
        self._device, self._read_ahead, self._advance = device, read_ahead, advance
        self._step_bytes = min(MAX_BYTES, read_ahead // 4)
        self._batches: dict[int, Batch] = {}
        self._closing = ExitStack()
        self._turn = 0
        self._filling: _Step | None = None
        self._flying: deque[_Step] = deque()
        self._ahead = self._scratch = self._untrimmed = 0

    def load(self, wants: Iterable[Want | DataFile]) -> Generator[Loaded, None, None]:
        """Yields the tensors in order, some at a time. A file among the wants is no longer needed, and is closed."""
        place = place_of_device(self._device) if self._device.type in ("cpu", "cuda") else None
        with self._closing:
            for want in wants:
                if isinstance(want, DataFile):
                    self._close_later(want)
                    continue
                while self._ahead and self._ahead + want.size > self._read_ahead:
                    yield self._finish()
                if place is HOST and self._untrimmed > MAX_BYTES and self._read_ahead < UNBOUNDED:
                    self._untrimmed = 0
                    trim()
                if want.strides is None and place and 0 < want.size <= MAX_BYTES:
                    self._add_whole(want, place)
                else:
                    yield from self._add_parts(want)
                while self._crowded():
                    yield self._finish()
            while self._flying or self._filling:
                yield self._finish()

    def _close_later(self, shard: DataFile) -> None:
        # The library would keep its descriptors for a while if the file were closed under a transfer.
        if self._filling or self._flying:
            (self._filling or self._flying[-1]).finished.append(shard)
        else:
            shard.close()

    def _add_whole(self, want: Want, place: Place) -> None:
        step, tensor = self._step(want.shard), torch.empty(want.shape, dtype=want.dtype, device=self._device)
        step.add(place, (want.offset,), want.size, tensor)
        step.bytes += want.size
        self._complete(step, want, tensor)

    def _add_parts(self, want: Want) -> Iterator[Loaded]:
        tensor = torch.empty(want.shape, dtype=want.dtype, device=self._device) if want.target is None else want.target
        strides = tensor.stride() if want.strides is None else want.strides
        for part in parts(Selection(want.offset, want.dtype, want.shape, strides), tensor) if want.size else ():
            while self._crowded():
                yield self._finish()
            step, size, memory = self._step(want.shard), part.length * len(part.offsets), part.target
            if part.strides is not None:
                memory = torch.empty(size, dtype=torch.uint8, device=memory.device if memory.is_cuda else "cpu")
                step.copies.append((part, memory))
                step.scratch += size
                self._scratch += size
            step.add(place_of_tensor(memory), part.offsets, part.length, memory)
            step.bytes += part.target.numel() * want.dtype.itemsize
        self._complete(self._step(want.shard), want, tensor)

    def _complete(self, step: _Step, want: Want, tensor: torch.Tensor) -> None:
        step.loaded.append((want.name, tensor))
        step.size += want.size
        self._ahead += want.size

    def _step(self, shard: DataFile) -> _Step:
        if not self._filling or self._filling.shard is not shard:
            self._submit()
            self._filling = _Step(shard)
        return self._filling

    def _crowded(self) -> bool:
        """Submits a step that is full, and says whether one must end before more is added."""
        step = self._filling
        if step and (step.bytes >= self._step_bytes or step.ranges >= MAX_RANGES or step.scratch >= MAX_SCRATCH):
            self._submit()
        return len(self._flying) >= _MAX_STEPS or self._scratch >= _MAX_SCRATCH_IN_FLIGHT

    def _submit(self) -> None:
        if step := self._filling:
            step.transfer = self._batch_for(step)._submit(step.prepared())
            self._flying.append(step)
            self._filling = None

    def _batch_for(self, step: _Step) -> Batch:
        """Host memory takes turns between two. A batch's thread also copies, and alone would leave the drive idle meanwhile.

        The second takes its own share of the pool, so it is not used with little read-ahead.
        """
        if HOST in step.job.ranges and self._flying and self._read_ahead > 2 * MAX_BYTES:
            self._turn ^= 1
        if self._turn not in self._batches:
            self._batches[self._turn] = Batch()
            self._closing.callback(self._batches[self._turn].close)
        return self._batches[self._turn]

    def _finish(self) -> Loaded:
        """Waits for the oldest step."""
        if self._flying:
            step = self._flying.popleft()
        else:
            assert self._filling
            step, self._filling = self._filling, None
        try:
            if step.transfer:
                step.transfer.result()
            else:
                run(step.prepared())
        except EOFError:
            raise EOFError(f"{step.shard.path}: the file has been cut off since it was opened") from None
        except OSError as error:
            error.filename = step.shard.path
            raise
        for part, scratch in step.copies:
            part.copy_from(scratch)
        for shard in step.finished:
            shard.close()
        self._ahead -= step.size
        self._untrimmed += step.size
        self._scratch -= step.scratch
        if self._advance:
            self._advance(step.bytes)
        return step.loaded
