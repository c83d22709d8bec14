"""The format's dtypes and shapes as PyTorch has them."""

import torch

from ._format import Entry, SafetensorError

_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
_TO_TORCH: dict[str, torch.dtype] = {ours: getattr(torch, theirs) for ours, theirs in _NAMES.items() if hasattr(torch, theirs)}
_FROM_TORCH = {dtype: name for name, dtype in _TO_TORCH.items()}


def to_torch(path: str, name: str, entry: Entry) -> tuple[torch.dtype, tuple[int, ...]]:
    dtype, shape = _TO_TORCH.get(entry[0]), entry[1]
    if dtype is None:
        raise SafetensorError(f"{path}: tensor {name!r} is {entry[0]}, which this PyTorch does not have")
    # The format counts 4-bit numbers, and PyTorch pairs of them.
    if entry[0] == "F4":
        if shape[-1] % 2:
            raise SafetensorError(f"{path}: tensor {name!r} is F4 with an odd last dimension, which PyTorch cannot hold")
        shape = (*shape[:-1], shape[-1] // 2)
    return dtype, shape


def from_torch(name: str, tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    dtype, shape = _FROM_TORCH.get(tensor.dtype), tuple(tensor.shape)
    if dtype is None or dtype == "F4" and not shape:
        raise ValueError(f"tensor {name!r} is {tensor.dtype} of shape {list(shape)}, which the format does not have")
    return dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape
