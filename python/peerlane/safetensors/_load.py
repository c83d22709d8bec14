"""Loading a model: whole, into tensors that exist, or a tensor at a time."""

import ctypes
import heapq
import math
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from typing import Any

import torch

from .._memory import require_memory
from ._dtypes import to_torch
from ._format import Entry, SafetensorError, parse
from ._model import Source, open_model
from ._pipeline import STEP, Loaded, Pipeline, Want
from ._progress import Bar
from ._selection import select
from ._shard import Shard

Device = str | int | torch.device
# What to read of each tensor, by its name, or by its name and shape. None, or no entry, is all of it.
Slices = Mapping[str, Any] | Callable[[str, tuple[int, ...]], Any] | None

# For tensors that are all kept, only the steps in flight are bounded.
UNBOUNDED = 1 << 62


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
    with open_model(filename) as holders:
        wants = _wants(filename, holders, names, slices)
        tensors: dict[str, Any] = dict.fromkeys(want.name for want in wants)
        for loaded in read(filename, wants, to_device(device), UNBOUNDED, progress):
            tensors.update(loaded)
    return tensors


def load_into(tensors: Mapping[str, torch.Tensor], filename: Source, *, slices: Slices = None, progress: bool | None = None) -> None:
    """Fills existing tensors with those of the same names. Their shapes are checked before any is changed.

    One of another dtype, or that is not contiguous, is filled as by `copy_`, a few MiB at a time.
    """
    with open_model(filename) as holders:
        wants = [aim(want, tensors[want.name]) for want in _wants(filename, holders, tensors, slices)]
        for _ in read(filename, wants, torch.device("cpu"), UNBOUNDED, progress):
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
    with open_model(filename) as holders, closing(read(filename, _wants(filename, holders, names, slices), device, read_ahead, progress)) as steps:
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
    for name, entry in parse("the data", len(data), lambda length, offset: bytes(data[offset : offset + length])).entries.items():
        dtype, shape = to_torch("the data", entry)
        tensors[name] = tensor = torch.empty(shape, dtype=dtype, device="cpu")
        bytes_of(tensor)[:] = memoryview(data)[entry.begin : entry.end]
    return tensors


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Those of a contiguous tensor in host memory, for as long as the caller keeps that."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def to_device(device: Device) -> torch.device:
    """Settles which GPU "cuda" means."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" and device.index is None else device


def want_of(shard: Shard, entry: Entry, index: Any = ...) -> Want:
    dtype, shape = to_torch(shard.path, entry)
    if index is ...:
        return Want(entry.name, shard, entry.begin, entry.end - entry.begin, dtype, shape)
    offset, _, shape, strides = select(entry.begin, dtype, shape, index)
    return Want(entry.name, shard, offset, math.prod(shape) * dtype.itemsize, dtype, shape, strides)


def aim(want: Want, target: torch.Tensor) -> Want:
    """Sends a tensor into one that exists."""
    try:
        require_memory(target)
        if target.shape != want.shape:
            raise ValueError(f"its shape is {list(target.shape)}, and {want.shard.path} gives {list(want.shape)}")
    except ValueError as error:
        raise ValueError(f"cannot load into tensor {want.name!r}: {error}") from None
    strides = want.strides or tuple(math.prod(want.shape[i + 1 :]) for i in range(len(want.shape)))
    return want._replace(strides=strides, target=target.detach())


def _wants(source: Source, holders: dict[str, Shard], names: Iterable[str] | None, slices: Slices) -> list[Want]:
    if isinstance(names, str):
        raise TypeError("names is a list of names, not one")
    if names is not None:
        chosen = set(names)
        _require_names(source, chosen, holders)
        holders, everything = {name: shard for name, shard in holders.items() if name in chosen}, holders
    else:
        everything = holders
    if slices is None:
        return [want_of(shard, shard.entries[name]) for name, shard in holders.items()]
    if isinstance(slices, Mapping):
        _require_names(source, slices, everything)
    wants = []
    for name, shard in holders.items():
        entry = shard.entries[name]
        index = slices.get(name) if isinstance(slices, Mapping) else slices(name, to_torch(shard.path, entry)[1])
        try:
            wants.append(want_of(shard, entry, ... if index is None else index))
        except IndexError as error:
            raise IndexError(f"{shard.path}: tensor {name!r}: {error}") from None
    return wants


def _require_names(source: Source, names: Iterable[str], holders: dict[str, Shard]) -> None:
    if missing := sorted(name for name in names if name not in holders):
        more = f", nor {len(missing) - 1} more that were asked for" if len(missing) > 1 else ""
        raise SafetensorError(f"{source}: there is no tensor {missing[0]!r}{more}")


def read(source: Source, wants: list[Want], device: torch.device, read_ahead: int, progress: bool | None) -> Generator[Loaded, None, None]:
    """Reads from files that are not needed afterwards."""
    wants = list(_across_drives(_once_each(wants)))
    if progress is None:
        one_file = isinstance(source, (str, os.PathLike)) and any(want.shard.path == os.fspath(source) for want in wants[:1])
        progress = not one_file and sys.stderr is not None and sys.stderr.isatty()
    for want in wants:
        if want.target is not None:
            # So that autograd notices if it had saved the old values.
            torch.autograd.graph.increment_version(want.target)
    with closing(Bar(sum(want.size for want in wants))) if progress else nullcontext() as bar:
        yield from Pipeline(device, read_ahead, bar.advance if bar else None).load(wants, {want.shard: want for want in wants})


def _once_each(wants: list[Want]) -> list[Want]:
    """Two reads into tied weights would race, and could leave a mixture. The later one wins."""
    by_memory: dict[object, Want] = {}
    for want in wants:
        target = want.target
        key = want.name if target is None else (target.device, target.data_ptr(), target.dtype, target.shape, target.stride())
        by_memory.pop(key, None)
        by_memory[key] = want
    return list(by_memory.values())


def _across_drives(wants: list[Want]) -> Iterable[Want]:
    """Takes turns among file systems, a step at a time, so that all are busy."""
    volumes: dict[int, list[Want]] = {}
    for want in wants:
        volumes.setdefault(want.shard.volume, []).append(want)
    if len(volumes) < 2:
        return wants
    return (want for _, want in heapq.merge(*map(_with_turns, volumes.values()), key=lambda pair: pair[0]))


def _with_turns(wants: list[Want]) -> Iterator[tuple[int, Want]]:
    before = 0
    for want in wants:
        yield before // STEP, want
        before += want.size
