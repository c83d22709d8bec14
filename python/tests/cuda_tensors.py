"""cuda_tensors.py cuda|cpu ROUTE DIRECTORY: the package with PyTorch's own allocator and streams, for make gpu-check.

Reads must take ROUTE, unless that is `any`. Exits 77, with the reason, if this machine cannot run it. On `cpu` it leaves
out what needs CUDA, which lets the tests run the rest.
"""

import random
import sys
import types
from pathlib import Path
from typing import Any

try:
    import safetensors.torch as theirs
    import torch
except ModuleNotFoundError as missing:
    print(f"{sys.executable} has no {missing.name}; set PYTHON to one that has")
    sys.exit(77)

import peerlane
import peerlane.safetensors as ours
from cuda_checkpoint import checkpoints
from samples import (
    DTYPE_NAMES,
    Tensors,
    assert_own_storage,
    assert_same,
    noise,
    pad_header,
    random_index,
    random_shape,
    save_sharded,
)

DEVICE, ROUTE, DIRECTORY = sys.argv[1], sys.argv[2], Path(sys.argv[3])
FILE = DIRECTORY / "file"
MIB = 1 << 20
cuda: Any = torch.cuda


def round_trips() -> None:
    dtypes = [getattr(torch, name) for name in DTYPE_NAMES if hasattr(torch, name)]
    tensors = {f"{dtype}{shape}": noise(shape, dtype) for dtype in dtypes for shape in ((0,), (1,), (301, 1001))}
    tensors["large"] = noise((9, 1_000_001))
    ours.save_file(tensors, FILE)
    data = FILE.read_bytes()
    pad_header(FILE, 1)
    loaded = ours.load_file(FILE, DEVICE)
    assert all(tensor.device.type == DEVICE for tensor in loaded.values())
    assert_same(loaded, tensors)
    assert_own_storage(loaded)
    ours.save_file(loaded, FILE)
    assert FILE.read_bytes() == data


def slices() -> None:
    rng = random.Random(1)
    for _ in range(10):
        tensor = noise(random_shape(rng), torch.bfloat16)
        theirs.save_file({"t": tensor}, FILE)
        with ours.safe_open(FILE, "pt", DEVICE) as file:
            for index in (random_index(rng, tuple(tensor.shape)) for _ in range(5)):
                assert_same({str(index): file.get_slice("t")[index]}, {str(index): tensor[index]})


def loading_in_place() -> None:
    source = torch.randn(3000, 2000)
    targets = {"same": torch.zeros(3000, 2000, device=DEVICE), "other": torch.zeros(2000, 3000, dtype=torch.half, device=DEVICE).T}
    theirs.save_file({name: source.clone() for name in targets}, FILE)
    ours.load_into(targets, FILE)
    assert_same(targets, {"same": source, "other": source.half()})


def be_busy() -> None:
    """Holds the current stream for about a tenth of a second."""
    cuda._sleep(200_000_000)


def peak_memory(model: Tensors) -> None:
    """Counts the bytes asked for. The allocator may add up to 1 MiB to a block, rather than split it."""
    size, largest = sum(t.nbytes for t in model.values()), max(t.nbytes for t in model.values())
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_stats()["requested_bytes.all.current"]
    assert sum(1 for _ in ours.iter_tensors(DIRECTORY, DEVICE, read_ahead=MIB)) == len(model)
    assert cuda.memory_stats()["requested_bytes.all.peak"] - before <= 2 * MIB + 2 * largest
    loaded = ours.load_file(DIRECTORY, DEVICE)
    assert cuda.memory_stats()["requested_bytes.all.peak"] - before <= size + 2 * MIB
    assert_same(loaded, model)


def blocks_that_kernels_still_use(model: Tensors) -> None:
    for stream in cuda.default_stream(), cuda.Stream():
        with cuda.stream(stream):
            earlier = ours.load_file(DIRECTORY, DEVICE)
            be_busy()
            for name in list(earlier):
                earlier.pop(name).zero_()
            assert_same(ours.load_file(DIRECTORY, DEVICE), model)


def a_consumer_that_lags_and_changes_streams(model: Tensors) -> None:
    streams, copies = [cuda.default_stream(), cuda.Stream()], {}
    tensors = ours.iter_tensors(DIRECTORY, DEVICE, read_ahead=MIB)
    for i in range(len(model)):
        with cuda.stream(streams[i % 2]):
            name, tensor = next(tensors)
            cuda._sleep(5_000_000)
            copies[name] = tensor.clone()
    cuda.synchronize()
    assert_same(copies, model)


def files_and_streams() -> None:
    want, stream = noise((4 * MIB,), torch.uint8), cuda.Stream()
    with cuda.stream(stream):
        source, tensor = want.cuda(), torch.zeros(4 * MIB, dtype=torch.uint8, device=DEVICE)
        be_busy()
        tensor.copy_(source)
        with peerlane.create(FILE) as file:
            file.write(tensor)
        assert FILE.read_bytes() == want.numpy().tobytes()
        exports = (
            types.SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__),
            types.SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__),
        )
        with peerlane.open(FILE) as file, peerlane.Batch() as batch, peerlane.Buffer(tensor) as buffer:
            for memory in *exports, buffer:
                be_busy()
                tensor.zero_()
                file.read(memory)
                assert torch.equal(tensor, source)
            be_busy()
            tensor.zero_()
            transfer = batch.read([peerlane.Request(file, tensor)], stream=stream)
            copy = tensor.clone()
            transfer.result()
            assert torch.equal(copy, source)
            pinned = torch.zeros_like(want).pin_memory()
            be_busy()
            pinned.copy_(tensor.zero_(), non_blocking=True)
            file.read(pinned)
            cuda.synchronize()
            assert torch.equal(pinned, want)


def main() -> None:
    if DEVICE == "cuda" and not cuda.is_available():
        print(f"PyTorch {torch.__version__} sees no GPU")
        sys.exit(77)
    round_trips()
    slices()
    loading_in_place()
    routes = peerlane.counters()[0].routes
    assert ROUTE == "any" or list(routes) == [ROUTE], routes
    checkpoints(DEVICE, DIRECTORY / "checkpoint")
    if DEVICE == "cuda":
        model = save_sharded(DIRECTORY, each=40)
        peak_memory(model)
        blocks_that_kernels_still_use(model)
        a_consumer_that_lags_and_changes_streams(model)
        files_and_streams()
    print(f"PyTorch {torch.__version__} read {routes}")


if __name__ == "__main__":
    main()
