"""Fills a planner's tensors, through the pipeline that loads models. That orders the reads with CUDA's streams."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from ..safetensors._pipeline import Pipeline
from ..safetensors._shard import DataFile
from ..safetensors._want import Want, aim
from ._archive import is_plain, outermost_first

# A planner may allocate each tensor that it is asked for, and keep it until it is committed.
_READ_AHEAD = 512 << 20


class Found(NamedTuple):
    """A saved tensor, on the meta device, whose storage lies at an offset of a file. The item wants a part of it."""

    item: ReadItem
    file: DataFile
    offset: int
    tensor: torch.Tensor


class _Read(NamedTuple):
    item: ReadItem
    want: Want
    # The planner's tensor, and the one that is read into: the same, if the first is plain.
    target: torch.Tensor
    landing: torch.Tensor


def fill(found: Iterator[Found], planner: LoadPlanner) -> None:
    reads = (_prepare(one, planner) for one in found)
    flying: OrderedDict[int, _Read] = OrderedDict()
    read = next(reads, None)

    def until_clash() -> Iterator[Want]:
        """Two reads into one tensor, as with tied weights, would race. The second waits for the next round."""
        nonlocal read
        while read and (address := read.landing.data_ptr()) not in flying:
            flying[address] = read
            yield read.want
            read = next(reads, None)

    while read:
        with closing(Pipeline(torch.device("cpu"), _READ_AHEAD).load(until_clash())) as steps:
            for loaded in steps:
                for _ in loaded:
                    _commit(flying.popitem(last=False)[1], planner)


def _prepare(found: Found, planner: LoadPlanner) -> _Read:
    item, part = found.item, found.tensor
    for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        part = part.narrow(dimension, start, length)
    target = planner.resolve_tensor(item).detach()
    if target.shape != part.shape:
        raise ValueError(f"cannot load into tensor {item.dest_index.fqn!r}: its shape is {list(target.shape)}, not {list(part.shape)}")
    landing = target if is_plain(target) and not target.is_meta else torch.empty_like(part, device="cpu")
    order = outermost_first(found.tensor)
    part, view = part.permute(order), landing.permute(order)
    offset = found.offset + int(part.storage_offset()) * part.itemsize
    want = Want(item.dest_index.fqn, found.file, offset, part.nbytes, part.dtype, tuple(part.shape), part.stride())
    return _Read(item, aim(want, view), target, landing)


def _commit(read: _Read, planner: LoadPlanner) -> None:
    if read.landing is not read.target:
        read.target.copy_(read.landing)
    planner.commit_tensor(read.item, read.target)
