"""The Python side of make bench's model rows: models.py DIRECTORY BYTES

Each line of input is one run, such as `load model cold cpu peerlane`, and is answered by a line of JSON. Every run has
a process of its own, forked from one that has imported PyTorch and no more.
"""

import functools
import gc
import json
import math
import mmap
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

try:
    import safetensors.torch as theirs
    import torch
except ModuleNotFoundError as missing:
    for _ in sys.stdin:
        print(json.dumps({"absent": f"{sys.executable} has no {missing.name}"}), flush=True)
    sys.exit()

import peerlane
import peerlane.safetensors as ours

MIB = 1 << 20
DIRECTORY, SIZE = Path(sys.argv[1]), int(sys.argv[2])
SHARDS = 4
READ_AHEAD = 32 * MIB
# A layer of TinyLlama, in bfloat16.
LAYER = {
    "q": (2048, 2048), "k": (256, 2048), "v": (256, 2048), "o": (2048, 2048),
    "gate": (5632, 2048), "up": (5632, 2048), "down": (2048, 5632), "norm1": (2048,), "norm2": (2048,),
}  # fmt: skip
LAYER_BYTES = 2 * sum(map(math.prod, LAYER.values()))
Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, torch.Tensor]
Answer = dict[str, Any]


def layers(first: int, count: int) -> Shapes:
    return {f"model.layers.{n}.{part}.weight": shape for n in range(first, first + count) for part, shape in LAYER.items()}


def files_of(model: str) -> dict[Path, Shapes]:
    each = math.ceil(SIZE / SHARDS / LAYER_BYTES)
    if model == "small":
        return {DIRECTORY / "small.safetensors": {f"model.layers.{i // 250}.experts.{i % 250}.weight": (64, 128) for i in range(20_000)}}
    count = {"model": SHARDS, "larger": 10 * SHARDS, "padded": 1, "odd": 1}[model]
    return {DIRECTORY / f"{model.replace('padded', 'model')}-{each}-{i:02}.safetensors": layers(i * each, each) for i in range(count)}


@functools.cache
def noise() -> torch.Tensor:
    return torch.randint(-30000, 30000, (16 * MIB,), dtype=torch.int16, generator=torch.Generator().manual_seed(1))


def content(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    start = int.from_bytes(name.encode(), "little") % 4_000_037
    return noise()[start : start + math.prod(shape)].view(shape)


def contents(shapes: Shapes) -> Tensors:
    return {name: content(name, shape).clone().view(torch.bfloat16) for name, shape in shapes.items()}


def check(model: str, tensors: Tensors, index: Callable[[str, tuple[int, ...]], Any] = lambda *_: ...) -> None:
    for shapes in files_of(model).values():
        for name, shape in shapes.items():
            if not torch.equal(tensors[name].cpu().view(torch.int16), content(name, shape)[index(name, shape)]):
                raise RuntimeError(f"wrong bytes in {name}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def write_by_hand(path: Path, shapes: Shapes, holes: bool) -> None:
    """With a header whose length is odd."""
    table, at = {}, 0
    for name, shape in sorted(shapes.items()):
        table[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (at, at := at + 2 * math.prod(shape))}
    header = json.dumps(table).encode()
    header += b" " * (1 - len(header) % 2)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in () if holes else table:
            file.write(content(name, shapes[name]).numpy().data)
        file.truncate(8 + len(header) + at)


def prepare(model: str, state: str) -> Answer:
    """Makes a model's files if need be, and leaves them cold or warm."""
    files = files_of(model)
    for path, shapes in files.items():
        if not path.exists():
            draft = path.with_suffix(".draft")
            if model in ("odd", "larger"):
                write_by_hand(draft, shapes, holes=model == "larger")
            else:
                theirs.save_file(contents(shapes), draft)
            sync(draft)
            draft.rename(path)
        with path.open("rb", buffering=0) as file:
            if state == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                room = bytearray(4 * MIB)
                while file.readinto(room):
                    pass
    (DIRECTORY / f"{model}.json").write_text(json.dumps({"weight_map": {name: path.name for path in files for name in files[path]}}))
    return {"files": [path.name for path in files]}


def stir(model: str) -> None:
    """Touches memory and frees it. A hypervisor may have taken back free pages, and the first side to get those would pay."""
    with mmap.mmap(-1, sum(path.stat().st_size for path in files_of(model)) * 5 // 4, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for at in range(0, len(memory), mmap.PAGESIZE):
            memory[at] = 1


def source_of(model: str) -> Path:
    return next(iter(files_of(model))) if model == "small" else DIRECTORY / f"{model}.json"


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def number(file: str, field: str) -> int:
    return int(re.findall(rf"^{field}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])


def load(model: str, state: str, device: str, way: str) -> Answer:
    if device != "cpu":
        if not torch.cuda.is_available():
            return {"absent": f"PyTorch {torch.__version__} sees no GPU"}
        torch.ones(1).to(device)
    paths, source = list(files_of(model)), source_of(model)
    tensors: Tensors = {}
    gc.collect()
    stir(model)
    start = time.perf_counter()
    if way == "peerlane":
        tensors = ours.load_file(source, device)
    for path in paths if way != "peerlane" else ():
        if way == "clone":
            tensors |= {name: tensor.clone() for name, tensor in theirs.load_file(path).items()}
        else:
            tensors |= theirs.load_file(path, device, backend="pread") if way == "pread" else theirs.load_file(path, device)
    if device != "cpu":
        torch.cuda.synchronize(device)
    took, size = time.perf_counter() - start, size_of(tensors.values())
    if way == "peerlane":
        check(model, tensors)
        if state == "cold" and peerlane.counters()[0].cached > size / 100:
            return {"absent": "the file system keeps its files in memory"}
    return {"figures": {"GB/s": size / took / 1e9}}


def rank(model: str, _state: str, dimension: str) -> Answer:
    def second_of_four(_: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
        cut = min(int(dimension), len(shape) - 1)
        return (*[slice(None)] * cut, slice(shape[cut] // 4, shape[cut] // 2))

    before = number("io", "read_bytes")
    tensors = ours.load_file(source_of(model), slices=second_of_four)
    fetched = number("io", "read_bytes") - before
    check(model, tensors, second_of_four)
    if fetched < size_of(tensors.values()):
        return {"absent": "the kernel does not count reads from this file system"}
    return {"figures": {"share of the bytes": fetched / sum(path.stat().st_size for path in files_of(model))}}


def memory(model: str, _state: str, way: str) -> Answer:
    Path("/proc/self/clear_refs").write_text("5")
    before = number("status", "VmRSS")
    if way == "whole":
        held = size_of(ours.load_file(source_of(model)).values())
    else:
        held = READ_AHEAD + max(tensor.nbytes for _, tensor in ours.iter_tensors(source_of(model), read_ahead=READ_AHEAD))
    return {"figures": {"MiB beside the tensors": (1024 * (number("status", "VmHWM") - before) - held) / MIB}}


def save(model: str, _state: str, way: str) -> Answer:
    shards = {path.with_suffix(".saved"): contents(shapes) for path, shapes in files_of(model).items()}
    stir(model)
    try:
        start = time.perf_counter()
        for path, tensors in shards.items():
            (ours if way == "peerlane" else theirs).save_file(tensors, path)
        # Syncing last lets the kernel write one shard while the next is copied.
        for path in () if way == "peerlane" else [*shards, DIRECTORY]:
            sync(path)
        took = time.perf_counter() - start
        size = sum(size_of(tensors.values()) for tensors in shards.values())
        if way == "peerlane":
            blank = {name: tensor.zero_() for tensors in shards.values() for name, tensor in tensors.items()}
            ours.load_into(blank, list(shards))
            check(model, blank)
        return {"figures": {"GB/s": size / took / 1e9}}
    finally:
        for path in shards:
            path.unlink(missing_ok=True)
        sync(DIRECTORY)


def apart(work: Callable[..., Answer], *arguments: str) -> Answer:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            answer = work(*arguments)
        except BaseException as error:  # noqa: BLE001 (the child must not return)
            answer = {"error": traceback.format_exception_only(error)[-1].strip()}
        os.write(writer, json.dumps(answer).encode())
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        text = pipe.read()
    status = os.waitpid(child, 0)[1]
    return json.loads(text) if text else {"error": f"the run ended with wait status {status}"}


def main() -> None:
    runs: dict[str, Callable[..., Answer]] = {"load": load, "rank": rank, "memory": memory, "save": save}
    for line in sys.stdin:
        name, model, state, *rest = line.split()
        answer = apart(prepare, model, state)
        if name != "prepare" and "error" not in answer:
            answer = apart(runs[name], model, state, *rest)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
