"""Looks up steps that were taken before. A search meets the same few tables of barriers and knowledge again and again.

A step is kept only if it depended on nothing but those tables, its group's position and its operands. They say where
memory holds values, but not which, since those differ with each piece of work. A step that comes near one is not kept.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar, cast

from fenceproof.analyze.program import Step
from fenceproof.isa import effects
from fenceproof.isa.effects import Slot
from fenceproof.machine.memory.cells import LARGEST_CELL
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.tables import TABLES, Board, Group, Location, State
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms.term import Value

Key = TypeVar("Key", bound=Hashable)
_MOST_ENTRIES = 8_000_000  # in the tables of all boards; each takes about 100 bytes
_MOST_SUCCESSORS = 12
_TABLES = tuple(name for name in TABLES if name != "cells")
_tables = attrgetter("live", "refused", "cause.facts", "order.facts", *_TABLES)

# Their handlers set `Turn.entangled` before they look at another group, or at a register that is no operand.
_RECALLED = (
    effects.Access,
    effects.Arrive,
    effects.ArriveWhenDone,
    effects.Barrier,
    effects.BulkCopy,
    effects.Collective,
    effects.Commit,
    effects.Fence,
    effects.MatrixAccess,
    effects.ProxyFence,
    effects.SmallCopy,
    effects.TmemAccess,
    effects.TmemCopy,
    effects.TmemFence,
    effects.TmemMma,
    effects.Wait,
    effects.WaitGroup,
    effects.WarpWait,
    effects.Wgmma,
    effects.WgmmaCommit,
)


class Taken(NamedTuple):
    board: Board
    outcome: Outcome | None
    pc: int
    held: tuple[int, int] | None
    expects: Value | None
    changes: int
    written: list[tuple[Slot, Value]]


def _operands(run: Run, pc: int, step: Step) -> Callable[[list[Value]], Hashable] | None:
    node, kept = step.node, run.program.slice
    if not isinstance(step.effect, _RECALLED) or node in kept.flags:
        return None
    slots = [run.program.guard, run.program.presence, *kept.uses[node]]
    if node in run.precision.stored or node in run.precision.compared:
        slots += [*node.reads, *node.payload]
    if step.guard is not None or isinstance(step.effect, effects.Arrive):
        slots += node.writes  # some lanes may keep what they hold
    slots += [run.program.counts[loop] for loop in node.block.loops if loop in run.program.counts]
    slots += map(run.program.stains.__getitem__, kept.stains.touched_by(node))
    if node in run.kernel.waits.early:
        slots += run.program.live_tries(pc)
    return itemgetter(*slots)


def _contents(state: State) -> tuple[Any, ...]:
    return *_tables(state), frozenset(state.cells)


def _comes_near(turn: Turn, cells: Iterable[Location]) -> bool:
    tokens = [token for token in turn.reached if isinstance(token, Token)]
    return any(t.low - LARGEST_CELL < at < t.high and t.region == region for t in tokens for region, at in cells)


def _copy(table: Any) -> Any:
    return table.copy() if isinstance(table, list | dict) else table


class Recall:
    """Between `enter` and `catch_up`, a state's tables may lag behind `board`."""

    def __init__(self, run: Run, perform: Callable[[Turn], Outcome | None]) -> None:
        self._run, self._perform = run, perform
        self._operands = [_operands(run, pc, step) for pc, step in enumerate(run.program.steps)]
        self._taken: dict[Hashable, Taken] = {}
        self._successors: dict[Board, list[Board]] = {}
        self._normal_forms: dict[Hashable, tuple[Board, Any]] = {}
        self._interned: dict[Hashable, tuple[Board, Any]] = {}
        self.context: Hashable = None  # all else that a step depends on
        self._board, self._lags, self._count = Board((None,) * (5 + len(_TABLES))), False, 0

    def forget(self) -> None:
        for table in (self._taken, self._successors, self._normal_forms, self._interned):
            table.clear()
        self._count = 0

    def enter(self, state: State) -> None:
        if self._count > _MOST_ENTRIES:
            self.forget()
        self._board = self._successor(state.board or self._board, state)

    def catch_up(self, state: State) -> None:
        state.board = self._board
        if self._lags:
            self._lags = False
            state.live, state.refused, cause, order, *tables, _ = self._board.contents
            state.cause.facts, state.order.facts = cause.copy(), order.copy()
            for name, table in zip(_TABLES, tables, strict=True):
                setattr(state, name, table.copy())

    def _successor(self, earlier: Board, state: State) -> Board:
        """The board that holds the state's tables. It shares with the earlier one those that have not changed."""
        now = _contents(state)
        if now == earlier.contents:
            return earlier
        known = self._successors.setdefault(earlier, [])
        for board in known:
            if now == board.contents:
                return board
        board = Board(
            tuple([old if old == new else _copy(new) for old, new in zip(earlier.contents, now, strict=True)])
        )
        known[:] = board, *known[: _MOST_SUCCESSORS - 1]
        self._count += sum(
            [len(new) for old, new in zip(earlier.contents[2:], board.contents[2:], strict=True) if old is not new]
        )
        return board

    def take(self, state: State, group: Group, step: Step) -> Outcome | None:
        operands, mask, key = self._operands[group.pc], group.mask, None
        if operands is not None:
            key = self._board, self.context, step, group.cta, mask, group.expects, operands(group.values)
            if (taken := self._taken.get(key)) is not None:
                board, outcome, group.pc, group.held, group.expects, changes, written = taken
                if board is not self._board:
                    self._board, self._lags = board, True
                if outcome is not Outcome.BLOCKED:
                    group.granted = None
                state.changes += changes
                for slot, value in written:
                    group.values[slot] = value
                return outcome
        self.catch_up(state)
        turn, symbols, changes = Turn(self._run, state, group, step), state.symbols, state.changes
        outcome, cells = self._perform(turn), self._board.contents[-1]
        board = self._board = self._successor(self._board, state)
        is_alone = not turn.entangled and group.mask == mask and state.symbols == symbols
        if key is not None and is_alone and cells == board.contents[-1] and not (cells and _comes_near(turn, cells)):
            changes = state.changes - changes
            self._taken[key] = Taken(board, outcome, group.pc, group.held, group.expects, changes, turn.written)
        return outcome

    def normalize(self, state: State, version: Hashable, normal_form: Callable[[], Key]) -> Key:
        """`normal_form` rewrites the state's tables and gives their key. It is the same function for one `version`."""
        self.enter(state)
        asked = self._board, version
        if (found := self._normal_forms.get(asked)) is None:
            key = normal_form()
            numbers = frozenset([*state.rows.items(), *state.shifts.items()]), *state.issued
            whole = key, state.live, frozenset(state.cells), numbers
            found = self._interned.get(whole) or (self._successor(self._board, state), key)
            self._normal_forms[asked] = self._interned[whole] = found
        self._board, self._lags = found[0], True
        self.catch_up(state)
        return cast(Key, found[1])
