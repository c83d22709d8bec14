"""Tensors and files for the tests. It needs no pytest, since the check on a real GPU uses it too."""

import json
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch as theirs
import torch

_DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)
DTYPE_NAMES = _DTYPES.split()
Tensors = dict[str, torch.Tensor]


def noise(shape: tuple[int, ...], dtype: torch.dtype = torch.float32, seed: int = 0) -> torch.Tensor:
    """Any bits at all, NaNs included."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    data = torch.frombuffer(bytearray(random.Random(f"{shape}{dtype}{seed}").randbytes(size)), dtype=torch.uint8).clone()
    return (data & 1 if dtype == torch.bool else data).view(dtype).view(shape)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integers[tensor.element_size()]).cpu()


def assert_same(got: Mapping[str, torch.Tensor], want: Mapping[str, torch.Tensor]) -> None:
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(got[name]), bits(tensor)), name


def assert_own_storage(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        assert tensor.is_contiguous() and not tensor.storage_offset() and storage.nbytes() == tensor.nbytes and storage.resizable(), name


def save_sharded(directory: Path, shards: int = 3, each: int = 20) -> Tensors:
    """Has the library save a model, as Transformers lays one out."""
    everything: Tensors = {}
    listed: dict[str, str] = {}
    for i in range(shards):
        tensors = {f"layers.{i}.{n}": noise((8 + 4 * n, 16 + 120 * n), (torch.bfloat16, torch.float32)[n % 2], i) for n in range(each)}
        name = f"model-{i + 1:05}-of-{shards:05}.safetensors"
        theirs.save_file(tensors, directory / name, {"format": "pt"})
        everything |= tensors
        listed |= dict.fromkeys(tensors, name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": listed}, indent=2))
    return everything


def pad_header(path: Path, spaces: int) -> None:
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 8 + spaces).to_bytes(8, "little") + data[8:end] + b" " * spaces + data[end:])


def random_shape(rng: random.Random) -> tuple[int, ...]:
    while math.prod(shape := tuple(rng.choice((1, 2, 3, 7, 40, 700, 1500)) for _ in range(rng.randint(1, 4)))) > 3_000_000:
        pass
    return shape


def random_index(rng: random.Random, shape: tuple[int, ...]) -> Any:
    def part(size: int) -> Any:
        def bound() -> int | None:
            return rng.choice((None, rng.randint(-size - 2, size + 2)))

        first = rng.randrange(size)
        return rng.choice((
            slice(None),
            rng.randrange(-size, size),
            slice(first, rng.randint(first + 1, size)),
            slice(bound(), bound(), rng.choice((None, 1, 2, 3, 300))),
        ))  # fmt: skip

    parts = [part(size) for size in shape]
    first = rng.randint(0, len(parts))
    parts[first : rng.randint(first, len(parts))] = [...]
    if parts[-1] is ... and rng.random() < 0.7:
        parts.pop()
    if rng.random() < 0.2:
        parts.insert(rng.randint(0, len(parts)), None)
    return parts[0] if len(parts) == 1 else tuple(parts)
