"""The names of a kernel's parameters, which a spec may use in place of positions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from fenceproof.ptx.scopes import written_name
from fenceproof.ptx.syntax import Function
from fenceproof.ptx.text import excerpt

NAME = r"[A-Za-z_]\w{0,99}(?:\.\w{1,99}){0,8}"
_GENERATED = re.compile(r".*_param_[0-9]+")
_FIRST_STAND_IN = 10_000  # past every position that a spec can write


class Names(NamedTuple):
    known: Sequence[str]  # by position; empty where a parameter has no name

    def position(self, name: str) -> int:
        """Raises `ValueError` with the cause."""
        if self.known.count(name) == 1:
            return self.known.index(name)
        if name in self.known:
            raise ValueError(f"several parameters are named {excerpt(name)}; give the position")
        named = [known for known in self.known if known]
        close = get_close_matches(name, named, n=1)
        listed = f"the names are {', '.join(named)}" if named else "give its position, or list the kernel's in `names`"
        raise ValueError(f"{excerpt(name)} is not a parameter; {f'did you mean `{close[0]}`?' if close else listed}")


class StandIns:
    """Gives each name a position of its own, so that a spec can be checked before its kernel is known."""

    def __init__(self) -> None:
        self.used: dict[str, int] = {}

    def position(self, name: str) -> int:
        return self.used.setdefault(name, _FIRST_STAND_IN + len(self.used))


Positions = Names | StandIns


def declared_names(kernel: Function) -> tuple[str, ...]:
    """Those of hand-written PTX. Compilers number their parameters."""
    names = (written_name(param.name) for param in kernel.params)
    return tuple("" if _GENERATED.fullmatch(name) or not re.fullmatch(NAME, name) else name for name in names)
