"""The storage writer: each rank publishes a data file, and then the coordinator publishes the metadata."""

import errno
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult

from .._batch import Batch
from .._file import create
from . import _directory
from ._pack import Packer


class FileSystemWriter(filesystem.FileSystemWriter):  # type: ignore[misc, unused-ignore]
    """Writes tensors from where they are. A checkpoint appears whole and durable or not at all, even over an older one."""

    path: Path

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = True, cache_staged_state_dict: bool = False) -> None:
        """The arguments are those of PyTorch's own writer."""
        super().__init__(path, overwrite=overwrite, cache_staged_state_dict=cache_staged_state_dict)
        self._older: list[str] = []

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)
        if not self.use_collectives:
            raise ValueError("with use_collectives=False no rank knows whether the others have saved, so the checkpoint could not appear whole")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self.path.mkdir(parents=True, exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Runs on the coordinator, before any rank writes."""
        if not self.overwrite and _directory.has_checkpoint(self.path):
            raise FileExistsError(errno.EEXIST, "there is a checkpoint already, and overwrite is False", str(self.path))
        self._older = _directory.parts(self.path)
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        # The name is not in the plan: a planner may cache that, and the next save would replace this one's file.
        name = _directory.new_data_name(self.rank or 0)
        results = []
        if plan.items:
            with create(self.path / name) as file, Batch() as batch:
                packer = Packer(file, batch)
                for item in plan.items:
                    try:
                        offset, length = packer.add(planner.resolve_data(item))
                    except ValueError as error:
                        raise ValueError(f"cannot save {item.index.fqn!r}: {error}") from error
                    results.append(WriteResult(item.index, length, filesystem._StorageInfo(name, offset, length)))
                packer.flush()
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Runs on the coordinator, if every rank has succeeded."""
        metadata.version, metadata.storage_meta = filesystem.CURRENT_DCP_VERSION, self.storage_meta()
        metadata.storage_data = {result.index: result.storage_data for of_rank in results for result in of_rank}
        with _directory.locked(self.path):
            self._replace(metadata)

    def _replace(self, metadata: Metadata) -> None:
        names = {place.relative_path for place in metadata.storage_data.values()}
        for name in names:
            if not (self.path / name).exists():
                raise FileNotFoundError(errno.ENOENT, "a rank's file is missing: the ranks must share the directory, and no other save may use it", str(self.path / name))
        _directory.sync_ancestors(self.path)
        with create(self.path / _directory.METADATA) as file:
            file.write(pickle.dumps(metadata))
        # If this writer has begun another save, that counts this one's files among the older.
        _directory.remove(self.path, set(self._older) - names)
