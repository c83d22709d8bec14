"""The files of a checkpoint's directory, and the order in which they change.

A checkpoint is whatever .metadata names. Data files get names that no other save uses, so replacing
.metadata is the one step that changes the checkpoint.
"""

import fcntl
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

METADATA = ".metadata"

# PyTorch's data files and ours, and the metadata that PyTorch's ranks write when they save without collectives.
_PART = re.compile(r"__\d+(_[0-9a-f]+\.distcp|\.metadata)")


def new_data_name(rank: int) -> str:
    return f"__{rank}_{uuid.uuid4().hex}.distcp"


def has_checkpoint(directory: Path) -> bool:
    return (directory / METADATA).exists() or (directory / f"__0{METADATA}").exists()


def parts(directory: Path) -> list[str]:
    """What earlier saves have left, whether they finished or not."""
    return [name for name in os.listdir(directory) if _PART.fullmatch(name)]


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keeps another save from deleting files between their check and their publication."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a directory, and must still take checkpoints.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # Closing is not enough if a child that was forked meanwhile has the descriptor too.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def sync_ancestors(directory: Path) -> None:
    """Makes the directory's own name durable, and those above it, which any rank may have made."""
    directory = directory.resolve()
    while not os.path.ismount(directory) and os.access(directory.parent, os.R_OK | os.W_OK):
        directory = directory.parent
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(directory: Path, names: Iterable[str]) -> None:
    """The new checkpoint is in place by now, so a failure here must not pass for a failed save."""
    for name in names:
        try:
            (directory / name).unlink(missing_ok=True)
        except OSError as error:
            warnings.warn(f"the checkpoint is saved, but a file of an older one remains: {error}", stacklevel=1)
