"""What each rank does under torchrun, for test_checkpoint_ranks.py: checkpoint_ranks.py save|load DIRECTORY"""

import sys
from pathlib import Path
from typing import Any

import peerlane
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_states import assert_same, noise
from peerlane.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

# Each tensor's shape, and its placement when it is saved and when it is loaded. No size divides evenly.
TENSORS = {
    "rows to rows": ((1001, 500), Shard(0), Shard(0)),
    "rows to columns": ((101, 6143), Shard(0), Shard(1)),
    "columns to rows": ((301, 1001), Shard(1), Shard(0)),
    "columns to columns": ((5, 61, 12_001), Shard(2), Shard(2)),
    "whole to rows": ((301, 301), Replicate(), Shard(0)),
    "rows to whole": ((301, 31), Shard(0), Replicate()),
    "fewer rows than ranks": ((1, 7), Shard(0), Shard(0)),
}
OTHERS = {"step": 12, "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}], "seed": noise(5056, dtype=torch.uint8)}


def whole() -> dict[str, Any]:
    return {name: noise(*shape) for name, (shape, _, _) in TENSORS.items()} | OTHERS


def sharded(side: int) -> dict[str, Any]:
    mesh, state = init_device_mesh("cpu", (dist.get_world_size(),)), whole()
    return state | {name: distribute_tensor(state[name], mesh, [row[side]], src_data_rank=None) for name, row in TENSORS.items()}


def local(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.to_local() if isinstance(value, DTensor) else value for name, value in state.items()}


def zeroed(state: dict[str, Any]) -> dict[str, Any]:
    tensors = {name: torch.zeros_like(value) for name, value in state.items() if isinstance(value, torch.Tensor)}
    return {"step": 0, "groups": [{"lr": 0, "betas": ()}]} | tensors


class FailingOnRankOne(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item: Any) -> Any:
        if dist.get_rank() == 1:
            raise OSError("this rank's drive has failed")
        return super().resolve_data(write_item)


def save(directory: Path) -> None:
    state = sharded(1)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(directory / "torch"))
    dcp.save(zeroed(state), storage_writer=FileSystemWriter(directory / "ours"))
    dcp.async_save(state, storage_writer=FileSystemWriter(directory / "ours")).result()
    try:
        dcp.save(zeroed(state), storage_writer=FileSystemWriter(directory / "ours"), planner=FailingOnRankOne())
    except dcp.CheckpointException as error:
        assert list(error.failures) == [1]
    else:
        raise AssertionError("a save succeeded without rank 1")


def load(directory: Path) -> None:
    expected = sharded(2)
    needed = sum(value.nbytes for value in local(expected).values() if isinstance(value, torch.Tensor))
    for saver in "ours", "torch":
        state, before = zeroed(expected), sum(peerlane.counters()[0].routes.values())
        dcp.load(state, storage_reader=FileSystemReader(directory / saver))
        assert_same(local(state), local(expected))
        read = sum(peerlane.counters()[0].routes.values()) - before
        assert read == needed, (read, needed)
    state = zeroed(expected)
    dcp.load(state, storage_reader=dcp.FileSystemReader(directory / "ours"))
    assert_same(local(state), local(expected))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
