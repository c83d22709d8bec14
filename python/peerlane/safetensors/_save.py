"""Saving tensors, in the very bytes that the library would write."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from .._batch import run
from .._file import File, Path, create
from .._job import Job
from .._library import OP_WRITE
from .._memory import of_tensor, require_memory
from ._dtypes import from_torch
from ._format import METADATA, lay_out
from ._load import bytes_of


def save_file(tensors: Mapping[str, torch.Tensor], filename: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Saves tensors once their streams' earlier work is done. The file appears whole and durable, or not at all."""
    start, offsets = _lay_out(tensors, metadata)
    # Where only peer-to-peer writes are allowed, the header too must come from a GPU.
    device = next((tensor.device for tensor in tensors.values() if tensor.is_cuda), "cpu")
    pieces = [(0, torch.frombuffer(bytearray(start), dtype=torch.uint8).to(device))]
    pieces += [(offset, _plain(tensors[name])) for name, offset in offsets.items()]
    with _instead_of_link(filename) if os.path.islink(filename) else create(filename) as file:
        job, handle = Job(OP_WRITE), file._use()
        for offset, tensor in pieces:
            memory = of_tensor(tensor)
            if memory.size:
                job.add(memory.place, [(handle, offset, memory.address, memory.size)], memory.owner)
        run(job)


@contextmanager
def _instead_of_link(path: Path) -> Iterator[File]:
    """Like `create`, but replaces the link, as the library does. In a Hugging Face cache, other revisions share its target."""
    directory = os.path.dirname(path) or "."
    passing = os.path.join(directory, f".peerlane-{secrets.token_hex(8)}")
    try:
        with create(passing) as file:
            yield file
        os.replace(passing, path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(passing)
        raise
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """Returns the bytes of the file that `save_file` would write."""
    start, offsets = _lay_out(tensors, metadata)
    on_host = [_plain(tensors[name]).cpu() for name in offsets]
    return b"".join([start, *map(bytes_of, on_host)])


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor if tensor.is_cuda or tensor.is_cpu else tensor.cpu()


def _lay_out(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> tuple[bytes, dict[str, int]]:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of tensors, not {type(tensors).__name__}")  # noqa: TRY004 (as the library does)
    for name, tensor in tensors.items():
        try:
            if not isinstance(name, str) or name == METADATA:
                raise ValueError("the format does not allow that name")
            if not isinstance(tensor, torch.Tensor):
                raise ValueError(f"it is of type {type(tensor).__name__}")  # noqa: TRY004
            require_memory(tensor)
            if not tensor.is_contiguous():
                raise ValueError("it is not contiguous: call .contiguous() on it")
        except ValueError as error:
            raise ValueError(f"cannot save tensor {name!r}: {error}") from None
    if shared := sharing(tensors):
        raise RuntimeError(f"these tensors share memory, and would not once loaded: {shared}; use save_model, or clone them")
    return lay_out([(name, *from_torch(name, tensor), tensor.nbytes) for name, tensor in tensors.items()], metadata)


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of a tensor's first byte, and of the one after its last."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + count * tensor.element_size()


def sharing(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Returns the groups of tensors whose memory overlaps."""
    groups: list[list[str]] = []
    last_device, reach = None, 0
    for device, begin, end, name in sorted((t.get_device(), *extent(t), name) for name, t in tensors.items() if t.numel() and not t.is_meta):
        if device != last_device or begin >= reach:
            groups.append([])
            last_device, reach = device, end
        groups[-1].append(name)
        reach = max(reach, end)
    return [sorted(group) for group in groups if len(group) > 1]
