"""What the tests of peerlane.checkpoint save, and how they compare it."""

from collections.abc import Mapping
from typing import Any

import torch


def noise(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> torch.Tensor:
    """Random bits, NaNs among them."""
    count = torch.Size(shape).numel()
    generator = torch.Generator().manual_seed(seed + count)
    bits = torch.randint(2 if dtype == torch.bool else 256, (count + 1, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return bits.view(dtype)[:count].view(shape).clone()


def blank(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: torch.zeros(value.shape, dtype=value.dtype) if isinstance(value, torch.Tensor) else None for name, value in state.items()}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1).view(torch.uint8)


def assert_same(got: Mapping[str, Any], want: Mapping[str, Any]) -> None:
    assert got.keys() == want.keys()
    for name, value in want.items():
        if isinstance(value, torch.Tensor):
            assert (got[name].dtype, got[name].shape) == (value.dtype, value.shape), name
            assert torch.equal(_bits(got[name]), _bits(value)), name
        else:
            assert got[name] == value, name
