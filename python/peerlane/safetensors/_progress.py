"""A progress bar on standard error."""

import shutil
import sys
import time


class Bar:
    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._started = self._drawn = time.monotonic()
        self._draw()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._drawn > 0.1:
            self._draw()

    def close(self) -> None:
        self._draw("\n")

    def _draw(self, end: str = "") -> None:
        self._drawn = time.monotonic()
        share = self._done / self._total if self._total else 1
        speed = self._done / max(self._drawn - self._started, 1e-9)
        figures = f"{int(100 * share):3}% {self._done / 1e9:6.2f}/{self._total / 1e9:.2f} GB {speed / 1e9:5.2f} GB/s"
        width = min(max(shutil.get_terminal_size().columns - len(figures) - 12, 0), 40)
        print(f"\rloading [{'=' * int(share * width):{width}}] {figures}", end=end, file=sys.stderr, flush=True)
