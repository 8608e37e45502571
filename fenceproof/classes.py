"""`dataclass`, with each method made when it is first used.

The library compiles up to six methods for every class, which would take a fifth of a usual run. Most are never called.
`frozen` is left to the type checker, since to enforce it makes each construction three times as slow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass"]

_NO_METHODS = {"init": False, "repr": False, "eq": False}
_ORDER = ("__lt__", "__le__", "__gt__", "__ge__")


class _Deferred:
    """Stands in a class for the method that the library makes under `options`."""

    def __init__(self, owner: type, name: str, **options: bool) -> None:
        self._owner, self._name, self._options = owner, name, options

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        heir = type(self._owner.__name__, (self._owner,), {"__doc__": self._name, "__slots__": ()})
        method = vars(dataclasses.dataclass(heir, **_NO_METHODS | self._options))[self._name]
        setattr(self._owner, self._name, method)
        return method.__get__(instance, kind)


def _declare(cls: type, *, frozen: bool = False, eq: bool = True, order: bool = False, **layout: bool) -> type:
    cls.__doc__ = cls.__doc__ or cls.__name__  # else the library works one out
    cls = dataclasses.dataclass(cls, **_NO_METHODS, **layout)
    methods: dict[str, _Deferred | None] = {
        "__init__": _Deferred(cls, "__init__", init=True),
        "__repr__": _Deferred(cls, "__repr__", repr=True),
    }
    if eq:
        methods["__eq__"] = _Deferred(cls, "__eq__", eq=True)
        methods["__hash__"] = _Deferred(cls, "__hash__", unsafe_hash=True) if frozen else None
    if order:
        methods |= {name: _Deferred(cls, name, eq=True, order=True) for name in _ORDER}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls: type | None = None, /, **options: bool) -> type | Callable[[type], type]:
        return _declare(cls, **options) if cls else lambda cls: _declare(cls, **options)
