"""Reads a litmus test: a name, comments, the initial state, a table of threads and a condition."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pyparsing as pp

from fenceproof.errors import InputError
from fenceproof.oracles.exact.events import Place
from fenceproof.oracles.litmus.instructions import NAME, NUMBER, number, read_instruction
from fenceproof.oracles.litmus.syntax import Condition, Name, Register, Test, Thread
from fenceproof.ptx.text import read_text

MAX_BYTES = 64 * 1024
MAX_BRACKETS = 24
_REGISTER = rf"P?(\d{{1,4}})\s*:\s*(%?{NAME})"


def read_test(path: Path) -> Test:
    return parse_test(read_text(path, MAX_BYTES), str(path))


def parse_test(text: str, file: str = "<litmus>") -> Test:
    return _Reader(text, file).read()


@cache
def _condition_grammar() -> pp.ParserElement:
    register = pp.Regex(_REGISTER, as_match=True).add_parse_action(lambda t: Register(int(t[0][1]), t[0][2]))
    constant = pp.Regex(NUMBER).add_parse_action(lambda t: number(t[0]))
    location = pp.Regex(NAME) | pp.Suppress("[") + pp.Regex(NAME) + pp.Suppress("]")
    value = (register | constant | location).set_name("a register, a location or a number")
    comparison = value + pp.one_of("== = != <= >= < >").set_name("a comparison") - value
    comparison.add_parse_action(lambda t: Condition(t[1], (t[0], t[2])))
    truth = pp.one_of("true false", as_keyword=True).add_parse_action(
        lambda t: Condition("and" if t[0] == "true" else "or", ())
    )
    either = pp.Forward()
    simple = (pp.Suppress("(") - either - pp.Suppress(")") | truth | comparison).set_name("a comparison")
    signed = pp.ZeroOrMore(pp.Literal("~") | pp.Keyword("not")) + simple
    signed.add_parse_action(lambda t: t[-1] if len(t) % 2 else Condition("not", (t[-1],)))
    both = (signed + pp.ZeroOrMore(pp.Suppress("/\\") - signed)).add_parse_action(lambda t: Condition("and", tuple(t)))
    either <<= (both + pp.ZeroOrMore(pp.Suppress("\\/") - both)).add_parse_action(lambda t: Condition("or", tuple(t)))
    return (either + pp.Suppress(pp.Opt(";"))).parse_with_tabs()


class _Reader:
    def __init__(self, text: str, file: str) -> None:
        self.file = file
        comments = r'"[^"]*"|\(\*.*?(?:\*\)|\Z)|//[^\n]*'
        self.text = re.sub(comments, lambda match: re.sub(r"[^\n]", " ", match[0]), text, flags=re.DOTALL)
        self.threads: dict[int, Thread] = {}
        self.memory: dict[str, int] = {}
        self.aliases: dict[str, Name] = {}

    def read(self) -> Test:
        header = re.match(r"\s*PTX\b[ \t]*([^\n{]*)", self.text, re.IGNORECASE)
        if not header:
            raise self._error(0, "a litmus test starts with `PTX` and its name")
        if '"' in self.text:
            raise self._error(self.text.index('"'), "a comment lacks its closing quote")
        opening = self.text.find("{", header.end())
        closing = self.text.find("}", opening)
        if opening < 0 or closing < 0:
            raise self._error(max(opening, header.end()), "expected the initial state, in braces")
        quantifier = re.compile(r"(~\s*|\bnot\s+)?\bexists\b|\bforall\b").search(self.text, closing)
        if not quantifier:
            raise self._error(len(self.text.rstrip()) - 1, "expected a condition: `exists`, `~exists` or `forall`")
        self._table(closing + 1, quantifier.start())
        self._state(opening + 1, closing)
        word = "~exists" if quantifier[1] else quantifier[0]
        return Test(header[1].strip(), self.memory, self.aliases, self.threads, word, self._condition(quantifier.end()))

    def _line(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def _error(self, position: int, cause: str) -> InputError:
        return InputError(self.file, self._line(position), cause)

    def _pieces(self, start: int, end: int) -> Iterator[tuple[int, str]]:
        for match in re.compile(r"[^;\s][^;]*").finditer(self.text, start, end):
            yield match.start(), match[0].strip()

    def _thread(self, index: int, position: int) -> Thread:
        if index not in self.threads:
            raise self._error(position, f"there is no thread P{index}")
        return self.threads[index]

    def _state(self, start: int, end: int) -> None:
        links: dict[str, tuple[int, str, str]] = {}
        for position, entry in self._pieces(start, end):
            if match := re.fullmatch(rf"{_REGISTER}\s*=\s*({NUMBER})", entry):
                self._thread(int(match[1]), position).registers[match[2]] = number(match[3])
            elif match := re.fullmatch(rf"({NAME})\s*=\s*({NUMBER})", entry):
                self.memory[match[1]] = number(match[2])
            elif match := re.fullmatch(
                rf"({NAME})\s*@\s*(generic|surface|texture|constant)\s+aliases\s+({NAME})", entry
            ):
                links[match[1]] = (position, match[2], match[3])
            else:
                forms = "`x = 0`, `P0:r0 = 0` or `y @ generic aliases x`"
                raise self._error(position, f"expected {forms}, not `{entry.splitlines()[0]}`")
        for alias, (position, _, _) in links.items():
            if alias in self.memory:
                raise self._error(position, f"`{alias}` is an alias, so it has no value of its own")
            chain = [alias]
            while chain[-1] in links:
                chain.append(links[chain[-1]][2])
                if len(chain) > len(links) + 1:
                    raise self._error(position, f"the aliases of `{alias}` form a cycle")
            address = next(name for name in chain if name not in links or links[name][1] == "generic")
            self.aliases[alias] = Name(chain[-1], address)

    def _table(self, start: int, end: int) -> None:
        rows = list(self._pieces(start, end))
        if not rows:
            raise self._error(start, "expected a table of threads, such as `P0@cta 0,gpu 0 | P1@cta 1,gpu 0 ;`")
        for heading in rows[0][1].split("|"):
            self._add_thread(heading.strip(), rows[0][0])
        for position, row in rows[1:]:
            cells = row.split("|")
            if len(cells) != len(self.threads):
                cause = f"this row has {len(cells)} cells for {len(self.threads)} threads; is a `|` or a `;` missing?"
                raise self._error(position, cause)
            for thread, cell in zip(self.threads.values(), cells, strict=True):
                self._add_cell(thread, cell.strip(), position)
        for thread in self.threads.values():
            for instruction in thread.instructions:
                if instruction.kind == "branch" and instruction.target not in thread.labels:
                    raise InputError(self.file, instruction.line, f"this thread has no label `{instruction.target}`")

    def _add_thread(self, heading: str, position: int) -> None:
        digits = r"\s*(\d{1,4})\s*"
        match = re.fullmatch(rf"P?{digits}@\s*cta{digits},(?:\s*cluster{digits},)?\s*gpu{digits}", heading)
        if not match:
            raise self._error(position, f"expected a heading such as `P0@cta 0,gpu 0`, not `{heading}`")
        index, cta = int(match[1]), int(match[2])
        if index in self.threads:
            raise self._error(position, f"two threads are called P{index}")
        cluster = int(match[3]) if match[3] else -1 - cta  # else a cluster of its own
        self.threads[index] = Thread(Place(int(match[4]), cluster, cta, index))

    def _add_cell(self, thread: Thread, cell: str, position: int) -> None:
        if label := re.match(rf"({NAME})\s*:\s*", cell):
            if label[1] in thread.labels:
                raise self._error(position, f"this thread already has a label `{label[1]}`")
            thread.labels[label[1]] = len(thread.instructions)
            cell = cell[label.end() :]
        if cell:
            try:
                thread.instructions.append(read_instruction(cell, self._line(position)))
            except ValueError as error:
                raise self._error(position, str(error)) from None

    def _condition(self, start: int) -> Condition:
        depth = 0
        for bracket in re.compile(r"[()]").finditer(self.text, start):
            depth += 1 if bracket[0] == "(" else -1
            if depth > MAX_BRACKETS:
                raise self._error(bracket.start(), f"brackets may nest at most {MAX_BRACKETS} deep")
        try:
            condition: Condition = _condition_grammar().parse_string(self.text[start:], parse_all=True)[0]
        except pp.ParseBaseException as error:
            position = min(start + error.loc, len(self.text.rstrip()) - 1)
            raise self._error(position, f"in the condition: {error.msg[:1].lower()}{error.msg[1:]}") from None
        known = {*self.memory, *self.aliases, *(name.location for name in self.aliases.values())}
        known |= {i.target for thread in self.threads.values() for i in thread.instructions if i.kind != "branch"}
        for leaf in condition.leaves():
            if isinstance(leaf, Register):
                self._thread(leaf.thread, start)
            elif isinstance(leaf, str) and leaf not in known:
                raise self._error(start, f"`{leaf}` is no location of this test; a register is written `P0:{leaf}`")
        return condition
