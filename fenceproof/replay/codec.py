"""Two-way conversions between JSON and typed values. Loading checks everything, and says where it failed."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any


class Malformed(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Codec:
    dump: Callable[[Any], Any]
    load: Callable[[Any, str], Any]  # the JSON value, and its path for messages


def _checked(accepts: Callable[[Any], bool], expected: str) -> Codec:
    def load(data: Any, path: str) -> Any:
        if not accepts(data):
            raise Malformed(f"`{path}` must be {expected}")
        return data

    return Codec(lambda value: value, load)


def _is_text(data: Any) -> bool:
    # A lone surrogate is valid JSON, but can be neither printed nor assembled.
    return isinstance(data, str) and (data.isascii() or data.encode(errors="ignore").decode() == data)


TEXT = _checked(_is_text, "a string")
FLAG = _checked(lambda data: isinstance(data, bool), "true or false")
_LIST = _checked(lambda data: isinstance(data, list), "a list")
_OBJECT = _checked(lambda data: isinstance(data, dict), "an object")


def integer(low: int, high: int) -> Codec:
    checked = _checked(lambda data: type(data) is int and low <= data <= high, f"an integer in {low}..{high}")
    return Codec(int, checked.load)


def one_of(choices: Collection[str | int]) -> Codec:
    return _checked(
        lambda data: type(data) in (str, int) and data in choices, f"one of: {', '.join(map(str, choices))}"
    )


def optional(inner: Codec) -> Codec:
    return Codec(
        lambda value: None if value is None else inner.dump(value),
        lambda data, path: None if data is None else inner.load(data, path),
    )


def sequence(item: Codec, least: int = 0, most: int = 1 << 20) -> Codec:
    def load(data: Any, path: str) -> tuple[Any, ...]:
        if not least <= len(_LIST.load(data, path)) <= most:
            raise Malformed(f"`{path}` must have {least if least == most else f'{least} to {most}'} items")
        return tuple(item.load(entry, f"{path}[{i}]") for i, entry in enumerate(data))

    return Codec(lambda value: [item.dump(entry) for entry in value], load)


def record(build: Callable[..., Any], added: Collection[str] = (), **fields: Codec) -> Codec:
    """Keys that it does not know are skipped, and those `added` may be absent, so that they need no new format."""

    def load(data: Any, path: str) -> Any:
        if missing := fields.keys() - _OBJECT.load(data, path).keys() - {*added}:
            raise Malformed(f"`{path or 'the file'}` lacks the key `{min(missing)}`")
        given = ((name, codec) for name, codec in fields.items() if name in data)
        return build(**{name: codec.load(data[name], f"{path}.{name}".lstrip(".")) for name, codec in given})

    return Codec(lambda value: {name: codec.dump(getattr(value, name)) for name, codec in fields.items()}, load)


def mapping(key: Codec, value: Codec) -> Codec:
    """As a list of `{"key": ..., "value": ...}`, since keys need not be strings."""
    entries = sequence(record(lambda key, value: (key, value), key=key, value=value))
    return Codec(
        lambda pairs: [{"key": key.dump(k), "value": value.dump(v)} for k, v in pairs.items()],
        lambda data, path: dict(entries.load(data, path)),
    )
