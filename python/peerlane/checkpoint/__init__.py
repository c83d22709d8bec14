"""Storage for torch.distributed.checkpoint, in PyTorch's own format. See docs/checkpoints.md."""

from ._reader import FileSystemReader
from ._writer import FileSystemWriter

__all__ = ["FileSystemReader", "FileSystemWriter"]
