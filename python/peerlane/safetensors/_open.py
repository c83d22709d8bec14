"""safe_open: a tensor or a slice at a time."""

import os
from typing import Any

import torch

from .._file import Path
from ._format import Entry, SafetensorError
from ._load import UNBOUNDED, Device, to_device, want_of
from ._pipeline import Pipeline, Want
from ._selection import is_basic
from ._shard import Shard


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
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return _read([want_of(self._shard, entry) for entry in self._shard.entries.values()], self._device)

    def get_slice(self, name: str) -> "Slice":
        return Slice(self._shard, self._shard.entry(name), self._device)


class Slice:
    """A tensor that is still in its file, which it keeps open. Indexing it reads what the index selects."""

    def __init__(self, shard: Shard, entry: Entry, device: Device) -> None:
        self._shard, self._entry, self._device = shard, entry, device

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        """An index with lists, tensors or booleans reads the whole tensor first."""
        if not is_basic(index):
            return self[...][index]
        return _read([want_of(self._shard, self._entry, index)], self._device)[self._entry.name]


def _read(wants: list[Want], device: Device) -> dict[str, torch.Tensor]:
    return {name: tensor for loaded in Pipeline(to_device(device), UNBOUNDED).load(wants) for name, tensor in loaded}
