"""The part of cuda_tensors.py that saves and loads a distributed checkpoint."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from peerlane.checkpoint import FileSystemReader, FileSystemWriter


def checkpoints(device: str, directory: Path) -> None:
    """On CUDA, each save and load begins while its tensors' stream still has work to do on them."""
    module: Any = torch.get_device_module(device)
    want = {"small": torch.randn(9), "large": torch.randn(3001, 2000), "transposed": torch.randn(2000, 3001).T}

    def change_late(state: dict[str, torch.Tensor]) -> None:
        if device == "cuda":
            module._sleep(200_000_000)
        for tensor in state.values():
            tensor.neg_()

    with module.stream(module.Stream()):
        for save in dcp.save, lambda state, **options: dcp.async_save(state, **options).result():
            for name, tensor in want.items():
                # One at a time, or the copy of one tensor would do the waiting for the others.
                state = {name: -tensor.to(device)}
                change_late(state)
                save(state, storage_writer=FileSystemWriter(directory), no_dist=True)
                for reader in FileSystemReader, dcp.FileSystemReader:
                    change_late(state)
                    dcp.load(state, storage_reader=reader(directory), no_dist=True)
                    assert torch.equal(state[name].cpu(), tensor), (name, reader)
