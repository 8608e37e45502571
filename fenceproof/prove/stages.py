"""The time that each pass has taken, without that of the passes inside it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stages:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._running: list[str] = []
        self._since = 0.0

    @property
    def seconds(self) -> dict[str, float]:
        """Up to now, also for those that still run."""
        self._charge()
        return dict(self._seconds)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        self._charge()
        self._running.append(stage)
        try:
            yield
        finally:
            self._charge()
            self._running.pop()

    def _charge(self) -> None:
        now = time.monotonic()
        for stage in self._running[-1:]:
            self._seconds[stage] = self._seconds.get(stage, 0.0) + now - self._since
        self._since = now
