"""Which function carries out which effect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fenceproof.isa.effects import Effect
from fenceproof.machine.turn import Outcome, Turn

Handler = Callable[[Turn, Any], Outcome | None]
H = TypeVar("H", bound=Handler)

HANDLERS: dict[type[Effect], Handler] = {}


def handles(kind: type[Effect]) -> Callable[[H], H]:
    def register(handler: H) -> H:
        HANDLERS[kind] = handler
        return handler

    return register
