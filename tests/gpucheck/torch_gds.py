"""Moves tensors with torch.cuda.gds through peerlane's libcufile, and compares every byte.

Usage: LD_PRELOAD=LIBRARY python3 torch_gds.py LIBRARY DIR

Exits 77, with the reason, if this machine's PyTorch cannot run it. Its last line
says how many bytes it asked for, and how many of them a peer-to-peer write has to
stage, to be compared with the library's own counts.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import types
from typing import Any, NoReturn

MIB = 1 << 20
GUARD = 4096
# Only whole, aligned units of this size are written peer-to-peer: 2 MiB with pages of 4 KiB.
GRAIN = mmap.PAGESIZE**2 // 8
COMPLEMENT = bytes(range(255, -1, -1))

# Size, file offset, and whether the tensor is registered. The first spans several
# pieces of an expandable segment; the second gets its freed addresses.
CASES = [
    (64 * MIB, GUARD, True),
    (64 * MIB, 2 * GUARD, False),
    (5 * MIB + 1235, GUARD + 333, True),
    (5 * MIB + 1235, GUARD + 333, False),
    (GUARD, GUARD, True),
    (1, GUARD + 1, False),
]


def cannot_run(reason: str) -> NoReturn:
    print(reason)
    sys.exit(77)


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        cannot_run(f"{sys.executable} has no PyTorch; set PYTHON to one that has")
    if not torch.cuda.is_available():
        cannot_run(f"PyTorch {torch.__version__} sees no GPU")
    # Without cuFile, PyTorch puts a Python function that raises in this one's place.
    built_in = isinstance(getattr(torch._C, "_gds_load_storage", None), types.BuiltinFunctionType)
    if not built_in or not hasattr(torch.cuda.gds, "GdsFile"):
        cannot_run(f"PyTorch {torch.__version__} has no torch.cuda.gds, or was built without cuFile")
    return torch


def require_library(path: str) -> None:
    """PyTorch may map NVIDIA's library as well, so ask which one the linker binds to."""
    ours, everything = ctypes.CDLL(os.path.abspath(path)), ctypes.CDLL(None)
    for name in ("cuFileRead", "cuFileWrite", "cuFileHandleRegister", "cuFileBufRegister"):
        bound, wanted = (ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value for library in (everything, ours))
        if bound is None or bound != wanted:
            sys.exit(f"{name} does not come from {path}")


def round_trip(torch: Any, path: str, size: int, offset: int, register: bool) -> None:
    def on_host(data: bytes) -> Any:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def put(data: bytes) -> None:
        with open(path, "wb") as plain:
            plain.write(data)
            plain.flush()
            os.fsync(plain.fileno())

    before, data, after = os.urandom(offset), os.urandom(size), os.urandom(GUARD)
    wrong = data.translate(COMPLEMENT)
    # PyTorch ignores short counts, so each destination starts with every byte wrong.
    put(before + data + after)
    tensor = on_host(wrong).to("cuda")
    storage = tensor.untyped_storage()
    if register:
        torch.cuda.gds.gds_register_buffer(storage)
    torch.cuda.gds.GdsFile(path, os.O_RDONLY).load_storage(storage, offset=offset)
    if not torch.equal(tensor.cpu(), on_host(data)):
        sys.exit(f"load_storage of {size} bytes at {offset} gave wrong bytes")

    put(before + wrong + after)
    torch.cuda.gds.GdsFile(path, os.O_RDWR).save_storage(storage, offset=offset)
    with open(path, "rb") as plain:
        if plain.read() != before + data + after:
            sys.exit(f"save_storage of {size} bytes at {offset} gave wrong bytes")
    if register:
        torch.cuda.gds.gds_deregister_buffer(storage)


def ragged(size: int, offset: int) -> int:
    """Counts a write's bytes outside whole units. The file goes on after it, so ends in none of those."""
    first, last = (offset + GRAIN - 1) // GRAIN, (offset + size) // GRAIN
    return size - max(last - first, 0) * GRAIN


def main(library: str, directory: str) -> None:
    torch = import_torch()
    require_library(library)
    with tempfile.TemporaryFile(dir=directory) as file:
        path = f"/proc/self/fd/{file.fileno()}"
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
        except OSError as error:
            cannot_run(f"PyTorch opens files with O_DIRECT, which this file system refuses: {error.strerror}")
        for case in CASES:
            round_trip(torch, path, *case)
            torch.cuda.empty_cache()
    asked, staged = sum(size for size, _, _ in CASES), sum(ragged(size, offset) for size, offset, _ in CASES)
    print(f"PyTorch {torch.__version__} asked for {asked} bytes each way; {staged} of those written are ragged", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
