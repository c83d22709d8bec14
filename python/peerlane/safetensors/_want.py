"""What is wanted of a model: which tensors, which part of each, and where it goes."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from .._memory import await_copies, require_memory
from ._dtypes import to_torch
from ._format import SafetensorError
from ._model import Source
from ._selection import select
from ._shard import DataFile, Shard

# What to read of each tensor, by its name, or by its name and shape. None, or no entry, is all of it.
Slices = Mapping[str, Any] | Callable[[str, tuple[int, ...]], Any] | None


class Want(NamedTuple):
    """A tensor to be read: `size` bytes of a dtype and a shape."""

    name: str
    shard: DataFile
    offset: int
    size: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Its strides in the file; None if it lies there in one piece and goes to a new tensor.
    strides: tuple[int, ...] | None = None
    target: torch.Tensor | None = None


class Share(NamedTuple):
    """All that is wanted of one file, and its size."""

    shard: DataFile
    size: int
    wants: Iterable[Want]


def want_of(shard: Shard, name: str, index: Any = ...) -> Want:
    entry = shard.entry(name)
    dtype, shape = to_torch(shard.path, name, entry)
    if index is ...:
        return Want(name, shard, shard.data_at + entry[2], entry[3] - entry[2], dtype, shape)
    offset, _, shape, strides = select(shard.data_at + entry[2], dtype, shape, index)
    return Want(name, shard, offset, math.prod(shape) * dtype.itemsize, dtype, shape, strides)


def aim(want: Want, target: torch.Tensor) -> Want:
    """Sends a tensor into one that exists."""
    try:
        require_memory(target)
        if target.shape != want.shape:
            raise ValueError(f"its shape is {list(target.shape)}, and {want.shard.path} gives {list(want.shape)}")
        if any(size > 1 and not stride for size, stride in zip(target.shape, target.stride())) and want.size:
            raise ValueError("it is expanded, so its elements share memory")
    except ValueError as error:
        raise ValueError(f"cannot load into tensor {want.name!r}: {error}") from None
    await_copies(target)
    # So that autograd notices if it had saved the old values.
    if not target.is_inference():
        torch.autograd.graph.increment_version(target)
    strides = want.strides or tuple(math.prod(want.shape[i + 1 :]) for i in range(len(want.shape)))
    return want._replace(strides=strides, target=target.detach())


def choose(source: Source, holders: dict[str, Shard], names: Iterable[str] | None, slices: Slices) -> list[Share]:
    if isinstance(slices, Mapping):
        _require_names(source, slices, holders)
    if isinstance(names, str):
        raise TypeError("names is a list of names, not one")
    if names is not None:
        chosen = set(names)
        _require_names(source, chosen, holders)
        holders = {name: shard for name, shard in holders.items() if name in chosen}
    if slices is not None:
        return shares_of([_sliced(shard, name, slices) for name, shard in holders.items()])
    # Whole tensors are looked up as their turn comes, while the drives are at work.
    by_shard: dict[Shard, list[str]] = {}
    for name, shard in holders.items():
        by_shard.setdefault(shard, []).append(name)
    return [
        Share(shard, sum(end - begin for _, _, begin, end in map(shard.entry, held)), map(partial(want_of, shard), held))
        for shard, held in by_shard.items()
    ]


def shares_of(wants: list[Want]) -> list[Share]:
    """Of tied targets only the last is read. Two reads would race, and could leave a mixture."""
    by_memory: dict[object, Want] = {}
    for want in wants:
        target = want.target
        key = want.name if target is None else (target.device, target.data_ptr(), target.dtype, target.shape, target.stride())
        by_memory.pop(key, None)
        by_memory[key] = want
    by_shard: dict[DataFile, list[Want]] = {}
    for want in by_memory.values():
        by_shard.setdefault(want.shard, []).append(want)
    return [Share(shard, sum(want.size for want in held), held) for shard, held in by_shard.items()]


def _sliced(shard: Shard, name: str, slices: Mapping[str, Any] | Callable[[str, tuple[int, ...]], Any]) -> Want:
    index = slices.get(name) if isinstance(slices, Mapping) else slices(name, want_of(shard, name).shape)
    try:
        return want_of(shard, name, ... if index is None else index)
    except IndexError as error:
        raise IndexError(f"{shard.path}: tensor {name!r}: {error}") from None


def _require_names(source: Source, names: Iterable[str], holders: dict[str, Shard]) -> None:
    if missing := sorted(name for name in names if name not in holders):
        more = f", nor {len(missing) - 1} more that were asked for" if len(missing) > 1 else ""
        raise SafetensorError(f"{source}: there is no tensor {missing[0]!r}{more}")
