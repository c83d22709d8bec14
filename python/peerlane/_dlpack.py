"""Reads the description of a tensor out of a DLPack capsule."""

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _COPIED = 1, 2


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def export(source: Any, stream: int | None) -> tuple[object, Tensor, bool]:
    """Returns a capsule, its tensor, and whether writing to that changes `source`.

    The capsule is never marked as used, so it keeps the memory until it is dropped, and then calls the deleter itself.
    """
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # the standard's way to learn that a producer is older than 1.0
        capsule = source.__dlpack__(stream=stream)
    if _name(capsule) != b"dltensor_versioned":
        return capsule, Tensor.from_address(_pointer(capsule, b"dltensor")), True
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise ValueError(f"the tensor comes as DLPack {managed.major}.{managed.minor}, and peerlane knows version 1")
    return capsule, managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
