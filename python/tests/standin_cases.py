"""standin_cases.py DIRECTORY p2p|staged: the package on the stand-in GPU. It needs only the standard library."""

import contextlib
import ctypes
import json
import random
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import standin_torch as torch

sys.modules["torch"] = torch

import peerlane
import peerlane.safetensors
from peerlane import _dlpack

ours: Any = peerlane.safetensors
DIRECTORY, PEER = Path(sys.argv[1]), sys.argv[2] == "p2p"
BOUNCED = "relay" if PEER else "staged"
MIB = 1 << 20
DATA = random.Random(1).randbytes(4 * MIB)


def blank(size: int) -> torch.Tensor:
    return torch.empty((size,), dtype=torch.uint8)


def cuda_array(tensor: torch.Tensor, stream: int | None = None) -> object:
    interface = {"shape": tensor.shape, "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 3, "stream": stream}
    return types.SimpleNamespace(__cuda_array_interface__=interface, tensor=tensor)


def dlpack(tensor: torch.Tensor) -> object:
    shape = (ctypes.c_int64 * 1)(*tensor.shape)
    described = _dlpack.Tensor(tensor.data_ptr() - 64, _dlpack.CUDA, 0, 1, 1, 8, 1, shape, None, 64)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(("PyCapsule_New", ctypes.pythonapi))

    def export(stream: int) -> object:
        assert stream == 1, "the legacy default stream"
        return new(ctypes.addressof(described), b"dltensor", None)

    return types.SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (_dlpack.CUDA, 0), tensor=tensor)


@contextlib.contextmanager
def reading(routes: dict[str, int]) -> Iterator[None]:
    before = peerlane.counters()[0].routes
    yield
    moved = {route: count - before.get(route, 0) for route, count in peerlane.counters()[0].routes.items()}
    assert {route: count for route, count in moved.items() if count} == routes, moved


def each_protocol_waits_for_earlier_work(file: peerlane.File) -> None:
    side = torch.Stream()
    ways: list[tuple[Any, torch.Stream]] = [
        (lambda tensor: tensor, side),
        (cuda_array, side),
        (lambda tensor: cuda_array(tensor, side.cuda_stream), side),
        (dlpack, torch.cuda.current_stream()),
    ]
    for export, stream in ways:
        with torch.cuda.stream(stream):
            tensor = blank(100_001)
            tensor.fill_late(7)
            result = file.read(export(tensor), 3)
        assert tensor.tobytes() == DATA[3:100_004]
        assert result.routes == {BOUNCED: 100_001}, result
        assert [(r.code, r.route, r.bytes) for r in result.reasons] == [("unregistered" if PEER else "gpu", BOUNCED, 100_001)], result


def registered_memory_goes_direct(file: peerlane.File) -> None:
    tensor = blank(4 * MIB)
    with peerlane.Buffer(cuda_array(tensor)) as buffer:
        result = peerlane.read([peerlane.Request(file, buffer, 2 * MIB - at, at, 2 * MIB) for at in (0, 2 * MIB)])
    assert result.routes == {"direct" if PEER else "staged": 4 * MIB}, result
    assert tensor.tobytes() == DATA[2 * MIB :] + DATA[: 2 * MIB]


def a_transfer_takes_its_turn_in_a_stream(file: peerlane.File) -> None:
    stream, gate = torch.Stream(), threading.Event()
    hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait() and None)
    tensor, copy = blank(MIB), blank(MIB)
    with peerlane.Batch() as batch:
        # Proofs and pools come first, because they may wait for the GPU.
        batch.read([peerlane.Request(file, tensor)], stream=stream).result()
        torch.call("cuLaunchHostFunc", stream.cuda_stream, hold, 0)
        try:
            transfer = batch.read([peerlane.Request(file, tensor, 5)], stream=stream)
            torch.call("cuMemcpyDtoDAsync_v2", copy.data_ptr(), tensor.data_ptr(), MIB, stream.cuda_stream)
            address = tensor.data_ptr()
            del tensor
            assert blank(MIB).data_ptr() != address and not transfer.done()
        finally:
            gate.set()
        assert transfer.result().routes == {BOUNCED: MIB}
    assert copy.tobytes() == DATA[5 : 5 + MIB]


def write_model() -> dict[str, bytes]:
    """Two shards, with headers of odd length, whose tensors take several of the allocator's segments."""
    rng = random.Random(2)
    model: dict[str, bytes] = {}
    listed: dict[str, str] = {}
    for shard in "a", "b":
        tensors = {f"{shard}{i:02}": rng.randbytes(4 * rng.choice((0, 1, 100, 4096, 70_001))) for i in range(40)}
        table, at = {}, 0
        for name, data in tensors.items():
            table[name] = {"dtype": "F32", "shape": [len(data) // 4], "data_offsets": [at, at := at + len(data)]}
        header = json.dumps(table).encode()
        header += b" " * (1 - len(header) % 2)
        (DIRECTORY / shard).write_bytes(len(header).to_bytes(8, "little") + header + b"".join(tensors.values()))
        model |= tensors
        listed |= dict.fromkeys(tensors, shard)
    (DIRECTORY / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    return model


def a_model_loads_into_blocks_that_kernels_still_use(model: dict[str, bytes]) -> None:
    largest, routes = max(map(len, model.values())), {BOUNCED: sum(map(len, model.values()))}
    for stream in torch.cuda.current_stream(), torch.Stream():
        with torch.cuda.stream(stream), reading(routes):
            blank(largest).fill_late(7)
            tensors = ours.load_file(DIRECTORY, "cuda")
        assert {name: tensor.tobytes() for name, tensor in tensors.items()} == model
    with reading(routes):
        assert {name: tensor.tobytes() for name, tensor in ours.iter_tensors(DIRECTORY, 0, read_ahead=MIB)} == model


def a_consumer_on_another_stream_spoils_no_later_tensor(model: dict[str, bytes]) -> None:
    largest, tensors = max(map(len, model.values())), ours.iter_tensors(DIRECTORY, 0, read_ahead=MIB // 2)
    kept = dict([next(tensors)])
    with torch.cuda.stream(torch.Stream()):
        next(tensor for _, tensor in tensors if tensor.nbytes == largest).fill_late(7)
        kept.update(tensors)
    assert len(kept) > 40 and all(tensor.tobytes() == model[name] for name, tensor in kept.items())


def a_save_follows_earlier_work(model: dict[str, bytes]) -> None:
    name = max(model, key=lambda name: len(model[name]))
    with torch.cuda.stream(torch.Stream()):
        tensors = ours.load_file(DIRECTORY, "cuda")
        tensors[name].fill_late(7)
        ours.save_file(tensors, DIRECTORY / "saved")
    data = (DIRECTORY / "saved").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    saved = {name: data[start:][slice(*entry["data_offsets"])] for name, entry in json.loads(data[8:start]).items()}
    assert saved == model | {name: b"\7" * len(model[name])}
    routes = peerlane.counters()[1].routes
    assert sum(routes.values()) == len(data) and routes[BOUNCED] > 0.9 * len(data), routes


def main() -> None:
    (DIRECTORY / "data").write_bytes(DATA)
    with peerlane.open(DIRECTORY / "data") as file:
        each_protocol_waits_for_earlier_work(file)
        registered_memory_goes_direct(file)
        a_transfer_takes_its_turn_in_a_stream(file)
    model = write_model()
    a_model_loads_into_blocks_that_kernels_still_use(model)
    a_consumer_on_another_stream_spoils_no_later_tensor(model)
    a_save_follows_earlier_work(model)
    routes = peerlane.counters()[0].routes
    print(routes.get("direct", 0) + routes.get("relay", 0), "bytes were read peer-to-peer")


if __name__ == "__main__":
    main()
