"""Checkpoints of one process, between peerlane's storage and PyTorch's own."""

import os
import pickle
import sys
from pathlib import Path
from typing import Any

import peerlane
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_states import assert_same, blank, noise
from peerlane.checkpoint import FileSystemReader, FileSystemWriter
from torch.testing._internal.two_tensor import TwoTensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
PAIRS = pytest.mark.parametrize(
    ("writer", "reader"),
    [(FileSystemWriter, FileSystemReader), (FileSystemWriter, dcp.FileSystemReader), (dcp.FileSystemWriter, FileSystemReader)],
    ids=["ours-ours", "ours-torch", "torch-ours"],
)


def moved() -> tuple[int, int]:
    reads, writes = peerlane.counters()
    return sum(reads.routes.values()), sum(writes.routes.values())


@PAIRS
def test_every_dtype_and_layout_comes_back_bit_for_bit(tmp_path: Path, writer: Any, reader: Any) -> None:
    state: dict[str, Any] = {f"{dtype} {rows}": noise(rows, 257, dtype=dtype) for dtype in DTYPES for rows in (3, 301)}
    state |= {f"{dtype} transposed": noise(300, 301, dtype=dtype).t() for dtype in DTYPES}
    state |= {
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 5),
        "parameter": torch.nn.Parameter(torch.randn(200, 200)),
        "view": noise(500, 300)[100:400],
        "columns": noise(3, 2100, 1100)[:, :, 7:1007],
        "channels last": noise(4, 16, 33, 35).contiguous(memory_format=torch.channels_last),
        "expanded": noise(1, 300).expand(300, 300),
        "conjugate": torch.randn(200, 200, dtype=torch.complex64).conj(),
        "step": 12,
        "text": "résumé",
        "blob": os.urandom(100_000),
    }
    dcp.save(state, storage_writer=writer(tmp_path))
    loaded = blank(state)
    dcp.load(loaded, storage_reader=reader(tmp_path))
    assert_same(loaded, state)


@pytest.mark.parametrize("writer", [FileSystemWriter, dcp.FileSystemWriter], ids=["ours", "torch"])
def test_only_the_tensors_asked_for_are_read_and_peerlane_moves_them(tmp_path: Path, writer: Any) -> None:
    state = {name: noise(300, 1000, seed=seed) for seed, name in enumerate("abc")}
    dcp.save(state, storage_writer=writer(tmp_path))
    loaded, before = {"b": torch.zeros(300, 1000)}, moved()[0]
    dcp.load(loaded, storage_reader=FileSystemReader(tmp_path))
    assert moved()[0] - before == state["b"].nbytes
    assert_same(loaded, {"b": state["b"]})


def test_large_tensors_start_on_a_block_and_peerlane_writes_every_byte(tmp_path: Path) -> None:
    state = {"odd": noise(3), "a": noise(70_001), "step": 1, "b": noise(90_001)}
    before = moved()[1]
    dcp.save(state, storage_writer=FileSystemWriter(tmp_path))
    assert moved()[1] - before == sum(path.stat().st_size for path in tmp_path.iterdir())
    (data,) = (path.read_bytes() for path in tmp_path.glob("*.distcp"))
    assert [data.index(state[name].numpy().tobytes()) % 4096 for name in "ab"] == [0, 0]


def test_targets_of_another_dtype_or_layout_are_filled_and_nothing_beside_them(tmp_path: Path) -> None:
    saved = torch.randn(1500, 1000)
    dcp.save(dict.fromkeys("abc", saved), storage_writer=FileSystemWriter(tmp_path))
    wide = torch.zeros(1500, 1200)
    loaded = {"a": torch.zeros(1500, 1000, dtype=torch.bfloat16), "b": torch.zeros(1000, 1500).t(), "c": wide[:, 100:1100]}
    dcp.load(loaded, storage_reader=FileSystemReader(tmp_path))
    assert_same({**loaded, "c": wide}, {"a": saved.bfloat16(), "b": saved, "c": torch.nn.functional.pad(saved, (100, 100))})


@PAIRS
def test_tensor_subclasses_are_left_to_pytorch(tmp_path: Path, writer: Any, reader: Any) -> None:
    a, b = torch.randn(200, 200), torch.randn(200, 200)
    with torch.serialization.safe_globals([TwoTensor]):
        dcp.save({"two": TwoTensor(a, b), "plain": a}, storage_writer=writer(tmp_path))
        loaded = {name: TwoTensor(torch.zeros(200, 200), torch.zeros(200, 200)) for name in ("two", "plain")}
        dcp.load(loaded, storage_reader=reader(tmp_path))
    assert all(map(torch.equal, [loaded["two"].a, loaded["two"].b, loaded["plain"].a, loaded["plain"].b], [a, b, a, a]))


def test_a_checkpoint_of_the_other_byte_order_is_swapped(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        dcp.save({"a": torch.tensor([0x0102], dtype=torch.int16)}, storage_writer=dcp.FileSystemWriter(tmp_path))
    loaded = {"a": torch.zeros(1, dtype=torch.int16)}
    dcp.load(loaded, storage_reader=FileSystemReader(tmp_path))
    assert loaded["a"].item() == 0x0201


def test_files_are_closed_as_the_load_goes(tmp_path: Path) -> None:
    state = {str(i): noise(10, seed=i) for i in range(300)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False))
    counts = [len(os.listdir("/proc/self/fd"))]

    class Counting(dcp.DefaultLoadPlanner):
        def commit_tensor(self, read_item: Any, tensor: torch.Tensor) -> None:
            counts.append(len(os.listdir("/proc/self/fd")))

    loaded = blank(state)
    dcp.load(loaded, storage_reader=FileSystemReader(tmp_path), planner=Counting())
    assert_same(loaded, state)
    assert max(counts) - counts[0] < 200


def test_a_planner_may_lend_one_buffer_for_every_tensor(tmp_path: Path) -> None:
    state = {str(i): noise(100_000, seed=i) for i in range(5)}
    dcp.save(state, storage_writer=FileSystemWriter(tmp_path))
    buffer, committed = torch.empty(100_000), {}

    class Lending(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, read_item: Any) -> torch.Tensor:
            return buffer

        def commit_tensor(self, read_item: Any, tensor: torch.Tensor) -> None:
            committed[read_item.dest_index.fqn] = tensor.clone()

    dcp.load(blank(state), storage_reader=FileSystemReader(tmp_path), planner=Lending())
    assert_same(committed, state)


def test_autograd_notices_a_load(tmp_path: Path) -> None:
    weight = torch.nn.Parameter(torch.ones(3))
    dcp.save({"weight": weight}, storage_writer=FileSystemWriter(tmp_path))
    loss = (weight * weight).sum()
    dcp.load({"weight": weight}, storage_reader=FileSystemReader(tmp_path))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_asynchronous_save_holds_the_values_of_its_start(tmp_path: Path) -> None:
    state: dict[str, Any] = {"a": noise(1000, 1000), "step": 1}
    # PyTorch pickles the writer for a save in another process.
    writer = pickle.loads(pickle.dumps(FileSystemWriter("unused")))
    future = dcp.async_save(state, storage_writer=writer, checkpoint_id=tmp_path / "new" / "1")
    state["a"].zero_()
    future.result()
    dcp.load(state, storage_reader=FileSystemReader(tmp_path / "new" / "1"))
    assert_same(state, {"a": noise(1000, 1000), "step": 1})
