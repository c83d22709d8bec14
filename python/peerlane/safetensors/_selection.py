"""Which bytes of a file an index selects, and how they reach a tensor."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# A narrower gap is read and dropped: it need not hold a whole sector, and each range costs a request.
_LEAST_GAP = 1024
# The most that one part reads in place, or through a scratch tensor, and the most ranges that it has.
MAX_BYTES = 32 << 20
MAX_SCRATCH = 4 << 20
MAX_RANGES = 512

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Selection(NamedTuple):
    """A view of a file. The offset counts bytes, and strides count elements."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def is_basic(index: Any) -> bool:
    """Whether PyTorch would answer the index with a view."""
    return all(
        part is None or part is Ellipsis or isinstance(part, slice) or _is_integer(part)
        for part in (index if isinstance(index, tuple) else (index,))
    )


def _is_integer(part: Any) -> bool:
    try:
        operator.index(part)
    except TypeError:
        return False
    return not isinstance(part, (bool, torch.Tensor))


def select(offset: int, dtype: torch.dtype, shape: tuple[int, ...], index: Any) -> Selection:
    """Leaves the meaning of an index, and its errors, to PyTorch."""
    if not is_basic(index):
        raise TypeError(f"a slice is made of integers, slices, None and ..., unlike {index!r}")
    view = torch.empty(shape, dtype=dtype, device="meta")[index]
    return Selection(offset + int(view.storage_offset()) * dtype.itemsize, dtype, tuple(view.shape), view.stride())


class Part(NamedTuple):
    """Ranges of the file, of one length, that in a row fill `target` or else a scratch tensor."""

    offsets: list[int]
    length: int
    target: torch.Tensor
    dtype: torch.dtype
    # Those of the elements in the scratch tensor, if there must be one.
    strides: tuple[int, ...] | None

    def copy_from(self, scratch: torch.Tensor) -> None:
        assert self.strides is not None
        target, dtype = self.target, self.dtype
        if target.dtype == dtype and not target.is_conj() and not target.is_neg():
            # PyTorch cannot copy every dtype, and must change no bit.
            dtype = _INTEGERS.get(dtype.itemsize, dtype)
            target = target.view(dtype)
        target.copy_(scratch.view(dtype).as_strided(target.shape, self.strides))


def reachable(target: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a file's bytes can go straight into a tensor."""
    return target.dtype == dtype and (target.is_cuda or target.is_cpu) and target.is_contiguous() and not (target.is_conj() or target.is_neg())


def parts(selection: Selection, target: torch.Tensor) -> Iterator[Part]:
    """Cuts the work of filling a tensor that is not empty into parts of bounded size."""
    offset, dtype, shape, strides = selection
    item = dtype.itemsize
    # The dimensions from `inner` on are read as one range, of `span` elements.
    inner, span = len(shape), 1
    while inner and (shape[inner - 1] == 1 or (strides[inner - 1] - span) * item < _LEAST_GAP):
        inner -= 1
        span += (shape[inner] - 1) * strides[inner]
    count = math.prod(shape[:inner])
    in_place = span == math.prod(shape[inner:]) and reachable(target, dtype)

    if count > MAX_RANGES or count * span * item > (MAX_BYTES if in_place else MAX_SCRATCH):
        cut = next(i for i, size in enumerate(shape) if size > 1)
        half = shape[cut] // 2
        for start, size in (0, half), (half, shape[cut] - half):
            narrowed = Selection(offset + start * strides[cut] * item, dtype, (*shape[:cut], size, *shape[cut + 1 :]), strides)
            yield from parts(narrowed, target.narrow(cut, start, size))
        return

    offsets = [offset]
    for size, stride in zip(shape[:inner], strides):
        offsets = [first + i * stride * item for first in offsets for i in range(size)]
    packed = tuple(span * math.prod(shape[i + 1 : inner]) for i in range(inner))
    yield Part(offsets, span * item, target, dtype, None if in_place else packed + strides[inner:])
