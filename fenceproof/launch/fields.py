"""How a spec names a parameter, or a field of one."""

from __future__ import annotations

from typing import NamedTuple

from fenceproof.launch.types import ParamKey

FIELD_BYTES = {f"{sign}{8 * size}": size for sign in "us" for size in (1, 2, 4, 8)} | {"f32": 4, "f64": 8}


class FieldName(NamedTuple):
    position: int
    offset: int = 0
    type: str | None = None  # None: the whole parameter

    @property
    def key(self) -> ParamKey:
        return self.position, self.offset

    def __str__(self) -> str:
        if self.type:
            return f"{self.position}+{self.offset}:{self.type}"
        return f"{self.position}+{self.offset}" if self.offset else str(self.position)
