"""Refusals of input that is too large, that the engine cannot follow, or that takes too long."""

from __future__ import annotations

import time

from fenceproof.errors import Undecided


class TooLarge(Undecided):
    def __init__(self, what: str, line: int | None = None) -> None:
        super().__init__(f"the exact engine takes at most {what}", line, "use the default engine, or a smaller launch")


class CannotFollow(Undecided):
    def __init__(self, what: str, line: int) -> None:
        super().__init__(f"the exact engine cannot follow {what}", line, "use the default engine")


def check_time(deadline: float | None) -> None:
    if deadline is not None and time.monotonic() > deadline:
        raise Undecided("the time limit ran out", remedy="raise --timeout")
