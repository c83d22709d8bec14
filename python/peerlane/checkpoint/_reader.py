"""The storage reader: finds each tensor that a rank needs in the checkpoint's files."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
)

from ..safetensors._shard import DataFile
from ._archive import Parser
from ._fill import Found, fill

# What is parsed of an archive lies this close to its ends.
_HEAD, _TAIL = 1024, 4096


class FileSystemReader(filesystem.FileSystemReader):  # type: ignore[misc, unused-ignore]
    """Reads the part of each tensor that this rank needs into the tensor itself, whichever FileSystemWriter saved it."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """A failure here reaches every rank before any has changed a tensor."""
        for path, items in self._by_file(plan).items():
            last = self.storage_data[items[-1].storage_index]
            size, needed = os.path.getsize(path), last.offset + last.length
            if size < needed:
                raise EOFError(f"{path} is cut off: it has {size} bytes, and {items[-1].storage_index.fqn!r} ends at {needed}")
        return plan

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        others: list[tuple[str, ReadItem]] = []
        fill(self._find(plan, others), planner)
        for path, item in others:
            with _naming(path, item):
                super().read_data(dataclasses.replace(plan, items=[item]), planner).wait()
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _by_file(self, plan: LoadPlan) -> dict[str, list[ReadItem]]:
        files: dict[str, list[ReadItem]] = {}
        for item in sorted(plan.items, key=lambda item: self.storage_data[item.storage_index].offset):
            files.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        return {os.path.join(self.path, name): items for name, items in files.items()}

    def _find(self, plan: LoadPlan, others: list[tuple[str, ReadItem]]) -> Iterator[Found]:
        """Leaves in `others` what only PyTorch can decode: objects, and tensors that are compressed or not plain."""
        parser = Parser()
        for path, items in self._by_file(plan).items():
            file = DataFile(path)  # closes when the last read from it has been dropped
            places = [self.storage_data[item.storage_index] for item in items]
            for place in places:
                for start, length in (place.offset, _HEAD), (max(place.offset + place.length - _TAIL, 0), _TAIL):
                    os.posix_fadvise(file.plain.fileno(), start, length, os.POSIX_FADV_WILLNEED)
            for item, place in zip(items, places):
                stored = None
                if item.type == LoadItemType.TENSOR and not place.transform_descriptors:
                    with _naming(path, item):
                        stored = parser.find(self._slice_file(file.plain, place), place.length)
                if stored:
                    yield Found(item, file, place.offset + stored.offset, stored.tensor)
                else:
                    others.append((path, item))


@contextmanager
def _naming(path: str, item: ReadItem) -> Iterator[None]:
    """A damaged pickle can raise anything, and says nothing of where it is."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{path}: cannot read {item.storage_index.fqn!r}: {error}") from error
