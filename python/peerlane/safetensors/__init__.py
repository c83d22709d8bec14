"""The calls of safetensors.torch and safe_open, and more for whole models. It needs PyTorch, and not safetensors."""

from ._format import SafetensorError
from ._load import iter_tensors, load, load_file, load_into
from ._module import load_model, save_model
from ._open import Slice, safe_open
from ._save import save, save_file

__all__ = [
    "SafetensorError",
    "Slice",
    "iter_tensors",
    "load",
    "load_file",
    "load_into",
    "load_model",
    "safe_open",
    "save",
    "save_file",
    "save_model",
]
