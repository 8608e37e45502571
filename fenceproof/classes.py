"""`dataclass`, with each method made when it is first used.

The library compiles up to six methods for every class, which would take a fifth of a usual run. Most are never called.
`frozen` is left to the type checker, since to enforce it makes each construction three times as slow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass"]

_Method = Callable[..., Any]
_NO_METHODS = {"init": False, "repr": False, "eq": False}
_ORDER = ("__lt__", "__le__", "__gt__", "__ge__")


class _Deferred:
    """Stands in a class for the method that `make` gives."""

    def __init__(self, owner: type, name: str, make: Callable[[type], _Method]) -> None:
        self._owner, self._name, self._make = owner, name, make

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        setattr(self._owner, self._name, method := self._make(self._owner))
        return method.__get__(instance, kind)


def _init(cls: type) -> _Method:
    known: dict[str, Any] = {"_MISSING": MISSING}
    positional, named, body = ["self"], ["*"], []
    for field in fields(cls):
        parameter = value = name = field.name
        if field.default is not MISSING:
            known[f"_{name}_"], parameter = field.default, f"{name}=_{name}_"
        elif field.default_factory is not MISSING:
            known[f"_{name}_"], parameter = field.default_factory, f"{name}=_MISSING"
            value = f"_{name}_() if {name} is _MISSING else {name}"
        if field.init:
            (named if field.kw_only else positional).append(parameter)
            body.append(f"self.{name} = {value}")
        elif parameter != name:
            body.append(f"self.{name} = _{name}_{'()' * (field.default is MISSING)}")
    body.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
    exec(f"def __init__({', '.join(positional + named * (len(named) > 1))}): {'; '.join(body)}", known)
    method: _Method = known["__init__"]
    method.__qualname__ = f"{cls.__qualname__}.__init__"
    return method


def _compared(cls: type) -> Callable[[object], object]:
    names = [field.name for field in fields(cls) if field.compare]
    return attrgetter(*names) if names else lambda _: ()


def _eq(cls: type) -> _Method:
    key = _compared(cls)
    return lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented


def _hash(cls: type) -> _Method:
    key = _compared(cls)
    return lambda self: hash(key(self))


def _of_the_library(name: str, cls: type, **options: bool) -> _Method:
    heir = type(cls.__name__, (cls,), {"__slots__": ()})
    method: _Method = vars(dataclasses.dataclass(heir, **_NO_METHODS | options))[name]
    return method


def _declare(cls: type, *, frozen: bool = False, eq: bool = True, order: bool = False, **layout: bool) -> type:
    cls.__doc__ = cls.__doc__ or cls.__name__  # else the library works one out
    cls = dataclasses.dataclass(cls, **_NO_METHODS, **layout)
    makers: dict[str, Callable[[type], _Method] | None] = {
        "__init__": _init,
        "__repr__": partial(_of_the_library, "__repr__", repr=True),
    }
    if eq:
        makers |= {"__eq__": _eq, "__hash__": _hash if frozen else None}
    if order:
        makers |= {name: partial(_of_the_library, name, eq=True, order=True) for name in _ORDER}
    for name, make in makers.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, make and _Deferred(cls, name, make))
    return cls


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls: type | None = None, /, **options: bool) -> type | Callable[[type], type]:
        return _declare(cls, **options) if cls else partial(_declare, **options)
