"""The header of a safetensors file: eight bytes of length, and JSON that says where each tensor lies."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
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


# A dtype, a shape, and offsets in the data. A plain tuple, because the garbage collector soon forgets those: with
# objects, the header of a large model would set off a full collection, which takes longer than parsing it.
Entry = tuple[str, tuple[int, ...], int, int]


class Header(NamedTuple):
    entries: dict[str, Entry]  # in the file's order
    metadata: dict[str, str] | None
    data_at: int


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
            raise SafetensorError(f"not a safetensors file: it starts with {start[:16]!r}")
        raise SafetensorError(f"its header of {length} bytes is past the format's limit of {MAX_HEADER}")
    if not length:
        raise SafetensorError("the file starts with zeros, as a download does that has not been written yet")
    if 8 + length > size:
        raise SafetensorError(f"the file is cut off: it has {size} bytes, and its header alone needs {8 + length}")
    try:
        table = json.loads(read(length, 8).decode(), object_hook=_as_entry)
    except (ValueError, RecursionError) as error:
        raise SafetensorError(f"its header is not JSON in UTF-8: {error}") from None
    if not isinstance(table, dict):
        raise SafetensorError("its header is not a JSON object")
    metadata = table.pop(METADATA, None)
    if metadata is not None and not _is_metadata(metadata):
        raise SafetensorError(f"its {METADATA} does not map strings to strings")
    for name, entry in table.items():
        _check_entry(name, entry)
    entries = {name: table[name] for name in sorted(table, key=lambda name: table[name][2] + table[name][3])}
    _check_tiling(entries, size - 8 - length)
    return Header(entries, metadata, 8 + length)


def _is_metadata(metadata: object) -> bool:
    return isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)


def _as_entry(fields: dict[str, Any]) -> object:
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if type(dtype) is str and type(shape) is list and type(offsets) is list and len(offsets) == 2:
        return dtype, tuple(shape), offsets[0], offsets[1]
    return fields


def _check_entry(name: str, entry: object) -> None:
    if type(entry) is not tuple:
        raise SafetensorError(f"tensor {name!r} lacks a dtype, a shape or two data_offsets")
    dtype, shape, begin, end = entry
    bits = BITS.get(dtype)
    if bits is None:
        raise SafetensorError(f"tensor {name!r} has the unknown dtype {dtype!r}")
    if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 63:
        raise SafetensorError(f"tensor {name!r} has the impossible data_offsets {str([begin, end])[:200]}")
    for size in shape:
        if type(size) is not int or not 0 <= size < 1 << 63 or (bits := bits * size) >> 66:
            raise SafetensorError(f"tensor {name!r} has the impossible shape {str(list(shape))[:200]}")
    if bits != 8 * (end - begin):
        raise SafetensorError(f"tensor {name!r} has {end - begin} bytes, but {dtype} of shape {str(list(shape))[:200]} takes {bits / 8:.17g}")


def _check_tiling(entries: dict[str, Entry], size: int) -> None:
    """The entries are in the order of their middles, so an empty tensor lies between its neighbours."""
    before, at, gap = "", 0, None
    for name, (_, _, begin, end) in entries.items():
        if begin < at:
            raise SafetensorError(f"tensors {before!r} and {name!r} overlap")
        if begin > at and not gap:
            gap = f"the {begin - at} bytes before tensor {name!r} belong to no tensor"
        before, at = name, end
    if gap:
        raise SafetensorError(gap)
    if at > size:
        raise SafetensorError(f"the file is cut off: its tensors need {at} bytes, and it has {size} of them")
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
