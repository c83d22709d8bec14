"""Where a tensor's bytes lie in what torch.save writes.

Each tensor of a distributed checkpoint is such an archive: an uncompressed zip file, with the bytes as
one member. PyTorch writes and parses all but that member, which is left for peerlane to move.
"""

import sys
from typing import IO, Any, NamedTuple

import torch


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a dtype, a shape, strides and bytes are all that there is to the tensor."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


class Frame(NamedTuple):
    """What goes before and after the bytes of a contiguous tensor."""

    head: bytes
    tail: bytes


class _FrameSink:
    """A file for torch.save, which seeks once, over the bytes that it skips."""

    def __init__(self) -> None:
        self.head, self.tail = bytearray(), bytearray()
        self._part = self.head

    def write(self, data: bytes) -> int:
        self._part += data
        return len(data)

    def seek(self, offset: int, whence: int) -> None:
        self._part = self.tail

    def flush(self) -> None:
        pass


def frame(dtype: torch.dtype, shape: torch.Size) -> Frame:
    # The memory is never touched. torch.empty would fill it where algorithms are to be deterministic.
    storage = torch.UntypedStorage(shape.numel() * dtype.itemsize, device="cpu")  # type: ignore[no-untyped-call, unused-ignore]
    sink: Any = _FrameSink()
    with torch.serialization.skip_data():
        torch.save(torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape), sink)
    return Frame(bytes(sink.head), bytes(sink.tail))


class Stored(NamedTuple):
    offset: int  # of the storage, in the archive
    tensor: torch.Tensor  # on the meta device: a view of that storage


class Parser:
    """Finds the tensors in archives. Those of a model are much alike, so it unpickles each kind once."""

    def __init__(self) -> None:
        self._kinds: dict[bytes, torch.Tensor | None] = {}

    def find(self, archive: IO[bytes], length: int) -> Stored | None:
        """Returns None if the archive holds anything but one plain, dense tensor in this machine's byte order."""
        members: Any = torch._C.PyTorchFileReader(archive)
        if not members.has_record("data/0") or members.has_record("data/1"):
            return None
        order = members.get_record("byteorder") if members.has_record("byteorder") else b"little"
        if order != sys.byteorder.encode():
            return None
        pickled = members.get_record("data.pkl")
        if pickled not in self._kinds:
            self._kinds[pickled] = _describe(archive)
        tensor = self._kinds[pickled]
        if tensor is None:
            return None
        offset = members.get_record_offset("data/0")
        if offset + tensor.untyped_storage().nbytes() > length:
            raise ValueError("it is larger than its archive")
        return Stored(offset, tensor)


def _describe(archive: IO[bytes]) -> torch.Tensor | None:
    archive.seek(0)
    try:
        tensor = torch.load(archive, map_location="meta", weights_only=True)
    except RuntimeError:  # a quantized tensor or a subclass may need real memory
        return None
    return tensor if is_plain(tensor) and tensor.permute(outermost_first(tensor)).is_contiguous() else None


def outermost_first(tensor: torch.Tensor) -> list[int]:
    """Orders the dimensions as they lie in memory. PyTorch saves a transposed or channels-last tensor as it is."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
