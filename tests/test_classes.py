"""Our `dataclass` gives what the library's does."""

import dataclasses
import inspect
import pickle

import pytest

from fenceproof.classes import dataclass


def declare(decorator, **options):
    @decorator(**options)
    class Base:
        first: int
        note: str = dataclasses.field(default="", compare=False, kw_only=True)

    @decorator(**options)
    class Point(Base):
        rest: tuple = dataclasses.field(default_factory=tuple)
        made: tuple = dataclasses.field(default_factory=tuple, init=False, compare=False)
        fixed: int = dataclasses.field(default=7, init=False, compare=False)

    return Base, Point


def outcome(action):
    try:
        return action()
    except TypeError:
        return TypeError


def behaviour(Base, Point):
    one, same, other = Point(1, note="a"), Point(1, (), note="b"), Point(2, (3,))
    return [
        outcome(action)
        for action in (
            lambda: [(p.name, p.kind, p.default is p.empty) for p in inspect.signature(Point).parameters.values()],
            lambda: (repr(one), repr(Base(1)), repr(dataclasses.replace(one, rest=(4,)))),
            lambda: (one == same, one == other, one == Base(1)),
            lambda: (hash(one) == hash(same), hash(other) == hash((2, (3,)))),
            lambda: (one < other, one >= same),
            lambda: (dataclasses.asdict(other), Point.__match_args__, hasattr(one, "__dict__")),
            lambda: Point(),
        )
    ]


@pytest.mark.parametrize("options", ["", "frozen", "frozen slots", "slots", "frozen order", "frozen -eq", "-eq"])
def test_a_class_behaves_as_with_the_library(options):
    chosen = {word.lstrip("-"): not word.startswith("-") for word in options.split()}
    ours, theirs = (behaviour(*declare(d, **chosen)) for d in (dataclass, dataclasses.dataclass))
    assert ours == theirs


@dataclass(slots=True)
class Spoken:
    word: str

    def __post_init__(self):
        self.word = self.word.upper()

    def __repr__(self):
        return self.word


def test_own_methods_stay_and_an_instance_can_be_sent():
    assert repr(pickle.loads(pickle.dumps(Spoken("a")))) == "A"
