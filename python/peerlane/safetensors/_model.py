"""Finds the files of a model, and which holds each tensor."""

import errno
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from .._file import Path
from ._format import MAX_HEADER, SafetensorError, refuse_pointer
from ._shard import DataFile, Shard

# A file, an index, a directory that holds either, or a list of files.
Source = Path | Sequence[Path]


@contextmanager
def open_model(source: Source) -> Iterator[dict[str, Shard]]:
    """Checks every header, and gives the file of each tensor, in the files' order."""
    index, listed = "", {}
    if not isinstance(source, (str, os.PathLike)):
        paths = [os.fspath(path) for path in source]
    elif (path := _find(os.fspath(source))).endswith(".json"):
        index, listed = path, _read_index(path)
        paths = sorted(set(listed.values()))
    else:
        paths = [path]
    with ExitStack() as stack:
        holders: dict[str, Shard] = {}
        for path in paths:
            if index and not os.path.exists(path):
                raise FileNotFoundError(errno.ENOENT, f"{index} lists a shard that is missing", path)
            shard = stack.enter_context(closing(Shard(path)))
            for name in shard.entries:
                if listed.get(name, path) == path and holders.setdefault(name, shard) is not shard:
                    raise SafetensorError(f"{path}: tensor {name!r} is also in {holders[name].path}")
        for name, path in listed.items():
            if name not in holders:
                raise SafetensorError(f"{path}: there is no tensor {name!r}, though {index} says so")
        yield holders


def _find(path: str) -> str:
    if not os.path.isdir(path):
        return path
    names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    # In Transformers' order. When it saves one file over shards, it leaves their index behind.
    for usual in "model.safetensors", "model.safetensors.index.json":
        if usual in names:
            return os.path.join(path, usual)
    for ending in ".safetensors.index.json", ".safetensors":
        found = [name for name in names if name.endswith(ending)]
        if len(found) > 1:
            raise SafetensorError(
                f"{path}: there is no model.safetensors.index.json to choose among {len(found)} files, such as {found[0]} "
                f"and {found[1]}: name an index, a file or a list of files"
            )
        # One shard by itself is what a download leaves that stopped before the index.
        if found and re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", found[0]):
            raise SafetensorError(f"{path}: {found[0]} is one shard of several, and their index is missing")
        if found:
            return os.path.join(path, found[0])
    raise FileNotFoundError(errno.ENOENT, "the directory has no safetensors file or index", path)


def _read_index(index: str) -> dict[str, str]:
    """Returns the path of each tensor's file."""
    with closing(DataFile(index)) as file:
        if file.size > MAX_HEADER:
            raise SafetensorError(f"{index}: an index may have at most {MAX_HEADER} bytes")
        text = os.pread(file.plain.fileno(), file.size, 0)
    try:
        refuse_pointer(text)
        try:
            table = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SafetensorError(f"the index is cut off, or is not JSON: {error}") from None
        listed = table.get("weight_map") if isinstance(table, dict) else None
        if not isinstance(listed, dict) or not listed or not all(isinstance(name, str) for name in listed.values()):
            raise SafetensorError("the index has no weight_map from tensors to file names")
        paths = {name: _beside(index, name) for name in set(listed.values())}
    except SafetensorError as error:
        raise SafetensorError(f"{index}: {error}") from None
    return {tensor: paths[name] for tensor, name in listed.items()}


def _beside(index: str, name: str) -> str:
    # Only the name is judged: in the Hugging Face cache every shard is a link to another directory.
    if os.path.isabs(name) or ".." in name.split("/"):
        raise SafetensorError(f"the shard {name!r} lies outside the index's directory")
    if "\0" in name or os.path.normpath(name) == ".":
        raise SafetensorError(f"{name!r} is not a file's name")
    return os.path.join(os.path.dirname(index), os.path.normpath(name))
