"""Turns the library's statuses into exceptions."""

import ctypes

from . import _library as c


class Error(RuntimeError):
    """A failure for which Python has no exception of its own, such as one of CUDA's."""


class NoPeerToPeerError(Error):
    """PEERLANE_ROUTE is p2p, and a transfer met an obstacle."""


class ForkedError(Error):
    """This process was forked from one that had already used peerlane."""


class CancelledError(Error):
    """The transfer's batch was closed before the transfer had been waited for."""


_CLASSES: dict[int, type[Exception]] = {
    c.ERR_INVALID: ValueError,
    c.ERR_HANDLE: ValueError,
    c.ERR_NO_MEMORY: MemoryError,
    c.ERR_NO_P2P: NoPeerToPeerError,
    c.ERR_TRUNCATED: EOFError,
}


def exception(status: int, errno: int, text: bytes) -> Exception:
    if status == c.ERR_FORKED:
        return ForkedError(
            "this process was forked from one that had already used peerlane: start it with the method 'spawn', "
            "as in DataLoader(..., multiprocessing_context='spawn'), or fork before the first use"
        )
    message = text.decode(errors="replace")
    if status == c.ERR_SYSTEM:
        return OSError(errno, message)
    return _CLASSES.get(status, Error)(message)


def check(status: int) -> None:
    """Raises the failure of this thread's latest call, if it failed."""
    if status < 0:
        raise exception(status, ctypes.get_errno(), c.library.peerlane_last_error())
