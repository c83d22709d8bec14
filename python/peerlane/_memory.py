"""Finds the bytes of a tensor, an array or a buffer, and what keeps them alive."""

import ctypes
import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _dlpack

# CU_STREAM_LEGACY. To the library, 0 would mean all the context's work, NCCL's endless kernels included.
LEGACY_STREAM = 1


class Place(NamedTuple):
    """Ranges of one place may share one of the library's buffers."""

    # A device's name or, where the memory might be of any kind, the address of the one object.
    kind: str | int
    # The stream whose earlier work may touch the memory; 0 for any.
    stream: int = 0
    # A registered buffer. It starts at the address `kind`.
    buffer: int = 0


# PyTorch's ordinary host memory.
HOST = Place("cpu")


class Memory(NamedTuple):
    address: int
    size: int
    writable: bool
    place: Place
    owner: object


def stream_handle(stream: Any) -> int:
    """Takes a CUstream as a number, or a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        stream = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if not isinstance(stream, int) or stream < 0:
        raise TypeError(f"{stream!r} is not a CUDA stream")
    return stream or LEGACY_STREAM


def describe(source: Any, stream: int = 0) -> Memory:
    """`stream` is the one that a transfer will be part of, if any."""
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        return of_tensor(source)
    if interface := getattr(source, "__cuda_array_interface__", None):
        return _of_cuda_array(source, interface)
    try:
        view = memoryview(source)
    except (TypeError, BufferError):
        if hasattr(source, "__dlpack__"):
            return _of_dlpack(source, stream)
        raise TypeError(f"{type(source).__name__} has neither __cuda_array_interface__, DLPack nor the buffer protocol") from None
    return _of_view(view)


def place_of_device(device: Any) -> Place:
    """The place of what PyTorch allocates on a device now."""
    if device.type == "cpu":
        return HOST
    if device.type != "cuda":
        raise ValueError(f"a tensor on {device} is in neither host memory nor a CUDA device's")
    return Place(str(device), stream_handle(sys.modules["torch"].cuda.current_stream(device)))


def place_of_tensor(tensor: Any) -> Place:
    # Any stream may be copying pinned memory, and the library must see that it is pinned.
    return Place(tensor.data_ptr()) if tensor.is_cpu and tensor.is_pinned() else place_of_device(tensor.device)


def await_copies(tensor: Any) -> None:
    """Lets the CPU use a tensor. Any stream may still be copying to or from a pinned one."""
    if tensor.is_cpu and tensor.is_pinned():
        sys.modules["torch"].cuda.synchronize()


def require_memory(tensor: Any) -> None:
    """Refuses a tensor whose elements do not lie in a storage of its own."""
    if tensor.layout != sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError("it is sparse, quantized or nested, not dense")
    if tensor.is_meta:
        raise ValueError("it is on the meta device, and has no memory")
    if tensor.numel():
        # A wrapper's address is only its offset. FSDP empties a storage and leaves its tensors as they are.
        item, first = tensor.element_size(), tensor.storage_offset()
        count = tensor.numel() if tensor.is_contiguous() else 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
        if tensor.data_ptr() in (0, first * item) or (first + count) * item > tensor.untyped_storage().nbytes():
            raise ValueError("it has no memory of its own, as with a DTensor or a storage that has been freed")


def of_tensor(tensor: Any) -> Memory:
    """PyTorch's own exports leave out its stream, and refuse parameters and some dtypes."""
    require_memory(tensor)
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("it is lazily conjugated or negated, so its bytes are not its values")
    if not tensor.is_contiguous():
        raise _not_contiguous()
    # A tensor of our own keeps the storage even if the caller's is given another.
    return Memory(tensor.data_ptr(), tensor.nbytes, True, place_of_tensor(tensor), tensor.detach())


def _of_cuda_array(source: object, interface: dict[str, Any]) -> Memory:
    kind = re.fullmatch(r"[<>|=][biufcmMSV](\d+)(\[\w+\])?", interface["typestr"])
    if not kind or interface.get("mask") is not None:
        raise ValueError(f"an array with a mask, or of type {interface['typestr']!r}, is not plain bytes")
    item, shape = int(kind[1]), interface["shape"]
    _require_contiguous(shape, interface.get("strides"), item)
    address, read_only = interface["data"]
    return Memory(address, math.prod(shape) * item, not read_only, Place(address, interface.get("stream") or 0), source)


def _of_dlpack(source: Any, stream: int) -> Memory:
    device, number = source.__dlpack_device__()
    if device not in (_dlpack.CPU, _dlpack.CUDA, _dlpack.CUDA_HOST, _dlpack.CUDA_MANAGED):
        raise ValueError(f"DLPack's device type {int(device)} is neither host memory nor a CUDA device's")
    # The producer makes this stream wait for its own work.
    stream = (stream or LEGACY_STREAM) if device in (_dlpack.CUDA, _dlpack.CUDA_MANAGED) else 0
    capsule, tensor, writable = _dlpack.export(source, stream or None)
    item, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits:
        raise ValueError("the tensor's elements are not whole bytes: view it as bytes first")
    shape = tensor.shape[: tensor.ndim]
    _require_contiguous(shape, tensor.strides[: tensor.ndim] if tensor.strides else None, 1)
    address = tensor.data + tensor.byte_offset
    place = Place(f"cuda:{number}" if device == _dlpack.CUDA else address, stream)
    return Memory(address, math.prod(shape) * item, writable, place, capsule)


# Py_buffer is eleven words or fewer, of which the first is the address.
_PyBuffer = ctypes.c_uint64 * 11
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _PyBuffer, ctypes.c_int)(("PyObject_GetBuffer", ctypes.pythonapi))
_release_buffer = ctypes.PYFUNCTYPE(None, _PyBuffer)(("PyBuffer_Release", ctypes.pythonapi))


def _of_view(view: memoryview) -> Memory:
    """While the view lives, its object can be neither resized nor closed."""
    if not view.c_contiguous:
        raise _not_contiguous()
    if "O" in re.sub(":[^:]*:", "", view.format):
        raise ValueError("an array of Python objects is not plain bytes")
    exported = _PyBuffer()
    _get_buffer(view, exported, 0)
    address = exported[0]
    _release_buffer(exported)
    return Memory(address, view.nbytes, not view.readonly, Place(address), view)


def _require_contiguous(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> None:
    if strides is not None and 0 not in shape:
        for size, stride in zip(reversed(shape), reversed(strides)):
            if size > 1 and stride != step:
                raise _not_contiguous()
            step *= size


def _not_contiguous() -> ValueError:
    return ValueError("the memory is not contiguous in row-major order")
