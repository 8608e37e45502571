"""Results of the last round of `--watch`, for the kernels whose instructions and launch have not changed."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from fenceproof.inputs.kernels import Target
from fenceproof.model import Model
from fenceproof.ptx.syntax import SourceLocation
from fenceproof.results import KernelResult, Site

_Places = tuple[tuple[int, int, SourceLocation | None], ...]  # of each instruction
_NAMES_A_LINE = re.compile(r"(?:lines? |\w:)\d")
_LABEL_OF_FUNCTION = re.compile(r"(?<=\$L__BB)\d+")  # nvcc numbers the functions of a module


class Note(NamedTuple):
    digest: bytes
    places: _Places
    result: KernelResult  # with only the engine's own assumptions


class Earlier:
    """Workers read it as it was when they were forked, and send a `Note` of what is to be kept."""

    def __init__(self) -> None:
        self._old: dict[bytes, Note] = {}
        self._new: dict[bytes, Note] = {}

    def keep(self, note: Note) -> None:
        self._new[note.digest] = note

    def end_round(self, *, is_whole: bool) -> None:
        """After a round in which a file did not build, its kernels are still remembered."""
        self._old, self._new = self._new if is_whole else self._old | self._new, {}

    def recall(self, target: Target, model: Model) -> KernelResult | None:
        note, places = self._old.get(_digest(target, model)), _places(target)
        if note is None or (note.places != places and not _can_move(note.result, target)):
            return None
        result = note.result if note.places == places else _moved(note, places)
        return replace(result, assumptions=(*target.launch.assumptions, *result.assumptions))


def note_of(target: Target, model: Model, result: KernelResult) -> Note:
    own = tuple(text for text in result.assumptions if text not in target.launch.assumptions)
    return Note(_digest(target, model), _places(target), replace(result, assumptions=own))


def _digest(target: Target, model: Model) -> bytes:
    from hashlib import sha256

    kernel, module = target.kernel, target.module
    head = replace(
        kernel,
        line=0,
        body_start=0,
        params=tuple(replace(param, line=0) for param in kernel.params),
        variables=tuple(replace(variable, line=0) for variable in kernel.variables),
        instructions=(),
    )
    code = [(instruction.opcode, instruction.operands, instruction.guard) for instruction in kernel.instructions]
    launch = replace(target.launch, assumptions=())
    text = _LABEL_OF_FUNCTION.sub("", repr((head, code))) + repr((module.file, module.version, module.target))
    return sha256(f"{text}{launch!r}{model!r}".encode(errors="surrogatepass")).digest()


def _places(target: Target) -> _Places:
    return tuple((i.line, i.column, i.source) for i in target.kernel.instructions)


def _can_move(result: KernelResult, target: Target) -> bool:
    """Only a proof with no line number in its words, and none in its spec."""
    words = (*result.assumptions, *(account.why for account in result.coverage.instructions))
    has_lines = result.findings or result.reasons or target.launch.accepted or any(map(_NAMES_A_LINE.search, words))
    return result.verdict == "proved" and not has_lines


def _moved(note: Note, places: _Places) -> KernelResult:
    moves, coverage = dict(zip(note.places, places, strict=True)), note.result.coverage

    def move(site: Site) -> Site:
        place = site.ptx_line, site.ptx_column, site.source
        return Site(*moves.get(place, place), site.label)

    roles = (
        replace(role, actions=tuple(replace(action, site=move(action.site)) for action in role.actions))
        for role in coverage.roles
    )
    accounts = tuple(replace(account, site=move(account.site)) for account in coverage.instructions)
    unreached = tuple(map(move, coverage.unreached))
    coverage = replace(coverage, roles=tuple(roles), unreached=unreached, instructions=accounts)
    return replace(note.result, coverage=coverage)
