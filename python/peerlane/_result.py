"""Adds up the library's results, and says once why bytes did not go peer-to-peer."""

import ctypes
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import _library as c
from ._errors import exception

_ROUTES: list[str] = [c.library.peerlane_route_name(route).decode() for route in range(4)]
_NOTHING = c.RESULT.unpack(bytes(c.RESULT.size))
_said: dict[str, object] = {}


class Reason(NamedTuple):
    """Why some bytes took `route` and not a better one. A remark has no bytes. Codes are stable; texts are not."""

    code: str
    route: str
    bytes: int
    text: str


class Result(NamedTuple):
    """What moved. `routes` has the same bytes by route, and `cached` those that came from the page cache."""

    bytes: int
    routes: dict[str, int]
    reasons: tuple[Reason, ...]
    cached: int


def by_route(counts: Iterable[int]) -> dict[str, int]:
    return {route: count for route, count in zip(_ROUTES, counts) if count}


class Tally:
    """The sum of some requests' results, and the first failure among them."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.ended_early = False
        self._counts: list[Sequence[int]] = [_NOTHING]
        self._reasons: dict[tuple[int, int, int], int] = {}

    def add(self, fields: Sequence[int], results: bytes, at: int) -> None:
        """Takes the struct at an offset of `results`, and its unpacked fields."""
        self._counts.append(fields)
        status = fields[1]
        if status == c.EOF:
            self.ended_early = True
        elif status and not self.error:
            self.error = exception(status, fields[2], results[at + c.ERROR_AT : at + c.RESULT.size].partition(b"\0")[0])
        for i in range(fields[8]):
            code, route, count, text = c.REASON.unpack_from(results, at + c.REASONS_AT + i * c.REASON.size)
            self._reasons[code, route, text] = self._reasons.get((code, route, text), 0) + count

    def result(self) -> Result:
        if self.error:
            raise self.error
        _, _, _, total, *routes, _, cached = map(sum, zip(*self._counts))
        reasons = tuple(
            Reason(c.library.peerlane_reason_name(code).decode(), _ROUTES[route], count, ctypes.string_at(text).decode(errors="replace"))
            for (code, route, text), count in self._reasons.items()
        )
        result = Result(total, by_route(routes), reasons, cached)
        _explain(result)
        return result


def _explain(result: Result) -> None:
    if "host" in result.routes:
        _say_once("host", "the memory is the host's, not a GPU's (route host)")
    for reason in result.reasons:
        # Nearly every write has ragged ends, and they are a few bytes.
        if reason.route == "staged" and reason.bytes and reason.code != "ragged":
            _say_once(reason.code, f"{reason.text} (route staged, reason {reason.code}; see `peerlane doctor`)")


def _say_once(code: str, why: str) -> None:
    mine = object()
    if _said.setdefault(code, mine) is mine:
        logging.getLogger("peerlane").warning("peerlane: not peer-to-peer: %s", why)
