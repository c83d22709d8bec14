"""The header of a safetensors file: eight bytes of length, and JSON that says where each tensor lies."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

MAX_HEADER = 100_000_000
METADATA = "__metadata__"

# The bits of each dtype. The library saves tensors in this order, which keeps each aligned.
BITS = {
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
    **dict.fromkeys(("F32", "U32", "I32"), 32),
    **dict.fromkeys(("BF16", "F16", "U16", "I16"), 16),
    **dict.fromkeys(("F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0", "F8_E4M3", "F8_E5M2", "I8", "U8"), 8),
    **dict.fromkeys(("F6_E3M2", "F6_E2M3"), 6),
    "F4": 4,
    "BOOL": 8,
}


class SafetensorError(ValueError):
    """A file or an index is not valid, or lacks a tensor. The message names the file and the cause."""


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    # From the start of the file.
    begin: int
    end: int


class Header(NamedTuple):
    entries: dict[str, Entry]  # in the file's order
    metadata: dict[str, str] | None


def parse(path: str, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Checks all that the header says of a file of that size. `read` takes a length and an offset."""
    try:
        return _parse(size, read)
    except SafetensorError as error:
        raise SafetensorError(f"{path}: {error}") from None


def refuse_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise SafetensorError("this is a Git LFS pointer, not the file itself: run `git lfs pull`")


def _parse(size: int, read: Callable[[int, int], bytes]) -> Header:
    start = read(32, 0)
    refuse_pointer(start)
    if len(start) < 8:
        raise SafetensorError(f"the file is cut off: it has {len(start)} bytes, and a header's length alone takes 8")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER:
        if start[8:9] != b"{":
            raise SafetensorError(f"not a safetensors file: it starts with {start[:16]!r}, and so its header is past the format's limit")
        raise SafetensorError(f"its header of {length} bytes is past the format's limit of {MAX_HEADER}")
    if 8 + length > size:
        raise SafetensorError(f"the file is cut off: it has {size} bytes, and its header alone needs {8 + length}")
    try:
        table = json.loads(read(length, 8).decode())
    except (ValueError, RecursionError) as error:
        raise SafetensorError(f"its header is not JSON in UTF-8: {error}") from None
    if not isinstance(table, dict):
        raise SafetensorError("its header is not a JSON object")
    metadata = table.pop(METADATA, None)
    if metadata is not None and not _is_metadata(metadata):
        raise SafetensorError(f"its {METADATA} does not map strings to strings")
    entries = [_entry(name, fields, 8 + length) for name, fields in table.items()]
    entries.sort(key=attrgetter("begin", "end"))
    _check_tiling(entries, 8 + length, size)
    return Header({entry.name: entry for entry in entries}, metadata)


def _is_metadata(metadata: object) -> bool:
    return isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)


def _entry(name: str, fields: Any, base: int) -> Entry:
    try:
        dtype, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        bits = BITS.get(dtype)
    except (KeyError, TypeError, ValueError):
        raise SafetensorError(f"tensor {name!r} lacks a dtype, a shape or two data_offsets") from None
    if bits is None:
        raise SafetensorError(f"tensor {name!r} has the unknown dtype {dtype!r}")
    if type(begin) is not int or type(end) is not int or not 0 <= begin <= end:
        raise SafetensorError(f"tensor {name!r} has the impossible data_offsets {[begin, end]}")
    for size in shape if type(shape) is list else [None]:
        if type(size) is not int or not 0 <= size < 1 << 63 or (bits := bits * size) >> 66:
            raise SafetensorError(f"tensor {name!r} has the impossible shape {str(shape)[:200]}")
    if bits != 8 * (end - begin):
        raise SafetensorError(f"tensor {name!r} has {end - begin} bytes, but {dtype} of shape {str(shape)[:200]} takes {bits / 8:.17g}")
    return Entry(name, dtype, tuple(shape), base + begin, base + end)


def _check_tiling(entries: list[Entry], at: int, size: int) -> None:
    before = ""
    for name, _, _, begin, end in entries:
        if begin < at:
            raise SafetensorError(f"tensors {before!r} and {name!r} overlap")
        if begin > at:
            raise SafetensorError(f"the {begin - at} bytes before tensor {name!r} belong to no tensor")
        before, at = name, end
    if at > size:
        raise SafetensorError(f"the file is cut off: it has {size} bytes, and its tensors need {at}")
    if at < size:
        raise SafetensorError(f"the last {size - at} bytes belong to no tensor")


def lay_out(tensors: Iterable[tuple[str, str, Sequence[int], int]], metadata: Mapping[str, str] | None) -> tuple[bytes, dict[str, int]]:
    """Takes names, dtypes, shapes and sizes. Returns the file's start, and the offset of each tensor, ascending."""
    if metadata is not None and not _is_metadata(metadata):
        raise TypeError("metadata must map strings to strings")
    table: dict[str, object] = {} if metadata is None else {METADATA: dict(metadata)}
    rank = {dtype: i for i, dtype in enumerate(BITS)}
    offsets, at = {}, 0
    for name, dtype, shape, size in sorted(tensors, key=lambda t: (rank[t[1]], t[0])):
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": (at, at + size)}
        offsets[name], at = at, at + size
    text = json.dumps(table, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise SafetensorError(f"a header of {len(text)} bytes would be past the format's limit of {MAX_HEADER}")
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + offset for name, offset in offsets.items()}
