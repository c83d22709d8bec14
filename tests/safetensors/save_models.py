"""Saves a model with the safetensors library, and the hashes of what that library reads back.

Usage: python3 save_models.py DIR

The library pads a header to a multiple of 8 bytes. DIR/padded.safetensors is as it
wrote it, with a header that ends inside a sector. DIR/odd.safetensors has a header
of odd length, as some published models do: it is the same file with other padding.
Each has a .json of its tensors' SHA-256.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]

LAYERS = 48
PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
SECTOR = 512


def make_tensors() -> Tensors:
    """Returns an adapter's many small matrices, two large ones, and the format's corner cases."""
    random = np.random.default_rng(1)

    def tensor(dtype: str, *shape: int) -> NDArray[Any]:
        size = np.dtype(dtype).itemsize * int(np.prod(shape))
        return np.frombuffer(random.bytes(size), dtype=dtype).reshape(shape)

    tensors = {
        "embedding": tensor("float32", 1543, 448),
        "head": tensor("float16", 1543, 449),
        "step": tensor("int64"),
        "empty": tensor("float32", 0, 8),
        "quantised": tensor("int8", 333, 211),
        "scales": tensor("uint8", 8201),
        "mask": tensor("uint8", 7) > 127,
    }
    for layer in range(LAYERS):
        for i, projection in enumerate(PROJECTIONS):
            name, rank = f"layers.{layer}.{projection}_proj", 4 + layer % 5
            tensors[f"{name}.lora_A.weight"] = tensor("float16", rank, 256 + i)
            tensors[f"{name}.lora_B.weight"] = tensor("float32", 256 + layer, rank)
    return tensors


def split(path: Path) -> tuple[bytes, bytes]:
    """Returns a file's header and its data."""
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    return whole[8:end], whole[end:]


def save_padded(tensors: Tensors, path: Path) -> None:
    for filler in ("", "x" * 8, "x" * 16):
        safetensors.numpy.save_file(tensors, str(path), metadata={"filler": filler})
        length = len(split(path)[0])
        if length % SECTOR != 0 and (8 + length) % SECTOR != 0:
            path.chmod(0o644)
            return
    sys.exit("the library pads its headers to whole sectors")


def save_odd(padded: Path, path: Path) -> None:
    header, data = split(padded)
    header = header.rstrip(b" ")
    header += b" " * (1 - len(header) % 2)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def hashes(tensors: Tensors) -> dict[str, str]:
    return {name: hashlib.sha256(tensor.tobytes()).hexdigest() for name, tensor in tensors.items()}


def main(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    tensors = make_tensors()
    padded, odd = directory / "padded.safetensors", directory / "odd.safetensors"
    save_padded(tensors, padded)
    save_odd(padded, odd)
    for path in (padded, odd):
        found = hashes(safetensors.numpy.load_file(str(path)))
        if found != hashes(tensors):
            sys.exit(f"the library reads other tensors from {path} than it was given")
        path.with_suffix(".json").write_text(json.dumps(found))
        print(f"{path}: safetensors {safetensors.__version__}, {len(found)} tensors, a header of {len(split(path)[0])} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
