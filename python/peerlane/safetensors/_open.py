"""safe_open: a tensor or a slice at a time."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from .._file import Path
from ._format import SafetensorError
from ._pipeline import UNBOUNDED, Device, Pipeline, to_device
from ._selection import is_basic
from ._shard import Shard
from ._want import Want, want_of


class safe_open:
    """An open file. Any thread may use it. Each call waits for its own read, so `load_file` is faster for many tensors."""

    def __init__(self, filename: Path, framework: str = "pt", device: Device | None = "cpu", *, backend: str | None = None) -> None:
        if framework not in ("pt", "torch", "pytorch"):
            raise ValueError(f"the framework is {framework!r}, and peerlane.safetensors makes only PyTorch's tensors: 'pt'")
        self._device = "cpu" if device is None else device
        self._path = os.fspath(filename)
        self._open: Shard | None = Shard(self._path)

    def __enter__(self) -> "safe_open":  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        # The file closes with its last slice, since those of the library also outlive the block.
        self._open = None

    @property
    def _shard(self) -> Shard:
        if self._open is None:
            raise SafetensorError(f"{self._path}: the file is closed")
        return self._open

    def keys(self) -> list[str]:
        return sorted(self._shard.entries)

    def offset_keys(self) -> list[str]:
        """The names in the order of their tensors in the file."""
        return list(self._shard.entries)

    def metadata(self) -> dict[str, str] | None:
        return None if self._shard.metadata is None else dict(self._shard.metadata)

    def get_tensor(self, name: str) -> torch.Tensor:
        return _read([want_of(self._shard, name)], self._device)[name]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return _read((want_of(self._shard, name) for name in self._shard.entries), self._device)

    def get_slice(self, name: str) -> "Slice":
        return Slice(self._shard, name, self._device)


class Slice:
    """A tensor that is still in its file, which it keeps open. Indexing it reads what the index selects."""

    def __init__(self, shard: Shard, name: str, device: Device) -> None:
        self._shard, self._name, self._device = shard, name, device
        self._dtype, self._shape, _, _ = shard.entry(name)

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def get_dtype(self) -> str:
        return self._dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        """An index with lists, tensors or booleans reads the whole tensor first."""
        if not is_basic(index):
            return self[...][index]
        return _read([want_of(self._shard, self._name, index)], self._device)[self._name]


def _read(wants: Iterable[Want], device: Device) -> dict[str, torch.Tensor]:
    return {name: tensor for loaded in Pipeline(to_device(device), UNBOUNDED).load(wants) for name, tensor in loaded}
