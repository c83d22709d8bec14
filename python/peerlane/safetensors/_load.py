"""Loading a model: whole, into tensors that exist, or a tensor at a time."""

import ctypes
import heapq
import itertools
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext

import torch

from ._dtypes import to_torch
from ._format import parse
from ._model import Source, open_model
from ._pipeline import UNBOUNDED, Device, Loaded, Pipeline, to_device
from ._progress import Bar
from ._selection import MAX_BYTES
from ._shard import DataFile
from ._want import Share, Slices, Want, aim, choose, shares_of


def load_file(
    filename: Source,
    device: Device = "cpu",
    *,
    names: Iterable[str] | None = None,
    slices: Slices = None,
    progress: bool | None = None,
    backend: str | None = None,
) -> dict[str, torch.Tensor]:
    """Loads a file, a model's directory or index, or a list of files. Each tensor has a storage of its own.

    `names` chooses tensors, and `slices` parts of them; the rest is not read. `backend` is taken and ignored.
    """
    tensors: dict[str, torch.Tensor] = {}
    with open_model(filename) as holders:
        for loaded in read(filename, choose(filename, holders, names, slices), to_device(device), UNBOUNDED, progress):
            tensors.update(loaded)
    return tensors


def load_into(tensors: Mapping[str, torch.Tensor], filename: Source, *, slices: Slices = None, progress: bool | None = None) -> None:
    """Fills existing tensors with those of the same names. Their shapes are checked before any is changed.

    One of another dtype, or that is not contiguous, is filled as by `copy_`, a few MiB at a time.
    """
    with open_model(filename) as holders:
        wants = [aim(want, tensors[want.name]) for share in choose(filename, holders, tensors, slices) for want in share.wants]
        for _ in read(filename, shares_of(wants), torch.device("cpu"), UNBOUNDED, progress):
            pass


def iter_tensors(
    filename: Source,
    device: Device = "cpu",
    *,
    names: Iterable[str] | None = None,
    slices: Slices = None,
    read_ahead: int | None = None,
    progress: bool | None = None,
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yields names and tensors, and keeps none that it has yielded. The arguments are those of `load_file`.

    The tensors that wait their turn take at most `read_ahead` bytes (256 MiB on a GPU, else 32 MiB), or are just one.
    """
    device = to_device(device)
    if read_ahead is None:
        read_ahead = (256 if device.type == "cuda" else 32) << 20
    # The caller may change streams between tensors, and the pipeline must not.
    home = torch.cuda.current_stream(device) if device.type == "cuda" else None
    with open_model(filename) as holders, closing(read(filename, choose(filename, holders, names, slices), device, read_ahead, progress)) as steps:
        while True:
            with nullcontext() if home is None else torch.cuda.stream(home):
                loaded = next(steps, None)
            if loaded is None:
                return
            while loaded:
                if home is not None and (now := torch.cuda.current_stream(device)) != home:
                    now.wait_stream(home)
                    loaded[0][1].record_stream(now)
                yield loaded.popleft()


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Loads from the bytes of a file, into host memory."""
    tensors = {}
    header = parse("the data", len(data), lambda length, offset: bytes(data[offset : offset + length]))
    for name, entry in header.entries.items():
        dtype, shape = to_torch("the data", name, entry)
        tensors[name] = tensor = torch.empty(shape, dtype=dtype, device="cpu")
        bytes_of(tensor)[:] = memoryview(data)[header.data_at + entry[2] : header.data_at + entry[3]]
    return tensors


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Those of a contiguous tensor in host memory, for as long as the caller keeps that."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def read(source: Source, shares: list[Share], device: torch.device, read_ahead: int, progress: bool | None) -> Generator[Loaded, None, None]:
    """Reads from files that are not needed afterwards."""
    if progress is None:
        one_file = isinstance(source, (str, os.PathLike)) and all(share.shard.path == os.fspath(source) for share in shares)
        progress = not one_file and sys.stderr is not None and sys.stderr.isatty()
    with closing(Bar(sum(share.size for share in shares))) if progress else nullcontext() as bar:
        yield from Pipeline(device, read_ahead, bar.advance if bar else None).load(_across_drives(shares))


def _across_drives(shares: list[Share]) -> Iterable[Want | DataFile]:
    """Takes turns among file systems, a step at a time, so that all are busy. Each file follows its last tensor."""
    volumes: dict[int, list[Iterable[Want | DataFile]]] = {}
    for share in shares:
        volumes.setdefault(share.shard.volume, []).extend((share.wants, [share.shard]))
    queues = [itertools.chain(*lists) for lists in volumes.values()]
    if len(queues) == 1:
        return queues[0]
    return (want for _, want in heapq.merge(*map(_with_turns, queues), key=lambda pair: pair[0]))


def _with_turns(wants: Iterable[Want | DataFile]) -> Iterator[tuple[int, Want | DataFile]]:
    before = 0
    for want in wants:
        yield before // MAX_BYTES, want
        before += want.size if isinstance(want, Want) else 0
