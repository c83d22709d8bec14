"""Finds and loads libpeerlane. Loading it starts no thread, so a process may still fork afterwards."""

import ctypes
import os

PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib", "libpeerlane.so.0")

try:
    # CDLL releases the GIL for the length of every call.
    library = ctypes.CDLL(PATH, use_errno=True)
except OSError as error:
    raise ImportError(f"{error}: install peerlane's wheel or, in a checkout, run `make python`") from None

library.peerlane_version_string.restype = ctypes.c_char_p
VERSION: str = library.peerlane_version_string().decode()
