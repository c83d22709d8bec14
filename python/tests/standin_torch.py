"""As much of PyTorch as whole tensors need, on the stand-in GPU, whose driver the real one cannot use.

Like the real allocator, this one carves blocks of 512 bytes from segments, and gives a freed block to the next tensor
of its stream at once, whatever work is still queued on it. It waits only for the streams of record_stream.
"""

import contextlib
import ctypes
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_SEGMENT = 2 << 20
_driver = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    status = getattr(_driver, name)(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments))
    assert status == 0, f"{name} gave {status}"


def make(name: str, *arguments: Any) -> int:
    made = ctypes.c_uint64()
    call(name, ctypes.byref(made), *arguments)
    return made.value


call("cuInit", 0)
call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))


class dtype(NamedTuple):
    name: str
    itemsize: int


uint8, int8, int16, int32, int64 = dtype("u1", 1), dtype("i1", 1), dtype("i2", 2), dtype("i4", 4), dtype("i8", 8)
bfloat16, float16, float32 = dtype("b2", 2), dtype("f2", 2), dtype("f4", 4)
strided, nn = "strided", types.SimpleNamespace(Module=object)


class device:
    type: str
    index: int | None

    def __init__(self, kind: Any, index: int | None = None) -> None:
        self.type, self.index = (kind.type, kind.index) if isinstance(kind, device) else (kind, index)

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"


class Stream:
    def __init__(self, handle: int | None = None) -> None:
        non_blocking = 1
        self.cuda_stream = make("cuStreamCreate", non_blocking) if handle is None else handle

    def wait_stream(self, other: "Stream") -> None:
        call("cuStreamSynchronize", other.cuda_stream)


_streams = [Stream(0)]


@contextlib.contextmanager
def _use(stream: Stream) -> Iterator[None]:
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


cuda = types.SimpleNamespace(current_device=lambda: 0, current_stream=lambda _=None: _streams[-1], stream=_use)
_free: dict[tuple[Stream, int], list[int]] = {}
_rest = [0, 0]


class Storage:
    def __init__(self, size: int) -> None:
        self._size, self._pool = size, _free.setdefault((_streams[-1], rounded := -(-size // 512) * 512), [])
        if not self._pool:
            if rounded > _rest[1]:
                _rest[:] = make("cuMemAlloc_v2", room := max(rounded, _SEGMENT)), room
            self._pool.append(_rest[0])
            _rest[:] = _rest[0] + rounded, _rest[1] - rounded
        self.address = self._pool.pop()
        self.other_streams: list[Stream] = []

    def nbytes(self) -> int:
        return self._size

    def __del__(self) -> None:
        for stream in self.other_streams:
            call("cuStreamSynchronize", stream.cuda_stream)
        self._pool.append(self.address)


class Tensor:
    layout, device = strided, device("cuda", 0)
    is_cuda, is_cpu, is_meta, is_nested, is_quantized = True, False, False, False, False

    def __init__(self, shape: tuple[int, ...], kind: dtype, storage: Storage | None = None) -> None:
        self.shape, self.dtype, self.nbytes = shape, kind, math.prod(shape) * kind.itemsize
        self._storage = storage or Storage(self.nbytes)

    def data_ptr(self) -> int:
        return self._storage.address

    def untyped_storage(self) -> Storage:
        return self._storage

    def detach(self) -> "Tensor":
        return Tensor(self.shape, self.dtype, self._storage)

    def record_stream(self, stream: Stream) -> None:
        self._storage.other_streams.append(stream)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))

    def is_contiguous(self) -> bool:
        return True

    def _zero(self) -> int:
        return 0

    is_conj = is_neg = storage_offset = get_device = _zero

    def tobytes(self) -> bytes:
        """After all the GPU's work."""
        data = ctypes.create_string_buffer(self.nbytes)
        call("cuCtxSynchronize")
        if self.nbytes:
            call("cuMemcpyDtoH_v2", data, self.data_ptr(), self.nbytes)
        return data.raw

    def fill_late(self, byte: int) -> None:
        """Plays a slow kernel on the current stream."""
        stream = _streams[-1].cuda_stream
        call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, 300_000)
        call("cuMemsetD8Async", self.data_ptr(), byte, self.nbytes, stream)


def empty(shape: tuple[int, ...], *, dtype: dtype, device: object = None) -> Tensor:
    return Tensor(shape, dtype)


def frombuffer(data: bytearray, *, dtype: dtype) -> Any:
    def to(_: device) -> Tensor:
        tensor = Tensor((len(data),), dtype)
        call("cuMemcpyHtoDAsync_v2", tensor.data_ptr(), bytes(data), len(data), _streams[-1].cuda_stream)
        return tensor

    return types.SimpleNamespace(to=to)
