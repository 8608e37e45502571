"""Imports in the parent what its workers need. A module that fails to load is reported by the worker that needs it."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from importlib import import_module

ENGINE_MODULES = {"fast": "fenceproof.prove", "exact": "fenceproof.oracles.exact"}
_ON_DEMAND = ("fenceproof.ptx.grammar", "fenceproof.repair", "fenceproof.oracles.interpret")
_LIBRARIES = ("numpy", "networkx", "z3", "pycxxfilt")


@cache
def load_first(*names: str) -> None:
    """Modules, or engines by their names."""
    for name in names:
        with suppress(Exception):
            import_module(ENGINE_MODULES.get(name, name))


def load_all(engines: Collection[str]) -> None:
    """Also what a worker would import only when its kernel needs it."""
    load_first(*_LIBRARIES, *engines, *_ON_DEMAND)
