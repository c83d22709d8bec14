"""Moves bytes between files and GPU or host memory, and says which way they went."""

from ._library import VERSION

__version__ = VERSION
