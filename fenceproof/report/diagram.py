"""Draws a schedule as SVG: time runs down, one step to a row.

A row holds one card and a gutter holds none, so an arrow that leaves along its row and descends in a gutter is free.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from textwrap import shorten, wrap
from xml.etree.ElementTree import Element

from fenceproof.report.lanes import Lane, Lanes
from fenceproof.report.markup import tag
from fenceproof.report.wording import StepWords, printable, threads_phrase

LANE, GUTTER, HEADER, ROW_GAP, LINE, PADDING = 256, 52, 50, 22, 16, 9
BARRIER_LANE, BARRIER_GAP = 108, 10
CHARACTER = 7.3  # the width of the 12px monospace font


@dataclass(frozen=True, slots=True)
class Card:
    left: int
    top: int
    right: int
    bottom: int
    lines: Sequence[str]

    @property
    def middle(self) -> int:
        return (self.top + self.bottom) // 2


def markers() -> Element:
    """The arrowheads, once for the page."""
    heads = [
        tag(
            "marker", tag("path", d="M0,0 L8,4 L0,8 z", class_=f"head {kind}"),
            id=f"head-{kind}", markerWidth=8, markerHeight=8, refX=8, refY=4,
            orient="auto", markerUnits="userSpaceOnUse",
        )
        for kind in ("program", "sync", "missing")
    ]  # fmt: skip
    return tag("svg", tag("defs", *heads), width=0, height=0, aria_hidden="true", class_="markers")


def _lane_left(at: int) -> int:
    return at * (LANE + GUTTER)


def _fit(text: str, width: float) -> str:
    most = int(width / CHARACTER)
    return text if len(text) <= most else text[: most - 1] + "…"


class Diagram:
    def __init__(self, lanes: Lanes, words: Sequence[StepWords], anchor: str) -> None:
        self._lanes, self._words, self._anchor = lanes, words, anchor
        self._gutter_use: Counter[int] = Counter()
        self._cards: list[Card] = []
        top = HEADER + ROW_GAP // 2
        for step, spanned in zip(words, lanes.of_step, strict=True):
            left, right = _lane_left(spanned[0]) + 6, _lane_left(spanned[-1]) + LANE - 6
            text = shorten(printable(step.what).replace("`", ""), 400, placeholder="…")
            text += f" ({step.when})".replace(" t", "\N{NO-BREAK SPACE}t") if step.when else ""
            lines = wrap(text, int((right - left - 2 * PADDING) / CHARACTER))
            self._cards.append(Card(left, top, right, top + LINE * (len(lines) + 2) + 2 * PADDING - 4, lines))
            top = self._cards[-1].bottom + ROW_GAP
        self._height = top - ROW_GAP // 2

    def svg(self) -> Element:
        barriers = self._lanes.barriers()
        width = _lane_left(len(self._lanes.lanes)) + len(barriers) * (BARRIER_LANE + BARRIER_GAP) + 2 * LINE
        return tag(
            "svg", *self._lane_columns(), *self._barrier_columns(), *self._arrows(), *self._step_cards(),
            viewBox=f"0 0 {width} {self._height}", width=width, style=f"min-width: {width * 3 // 4}px",
            class_="diagram", aria_label="The schedule",
        )  # fmt: skip

    def _column(self, left: int, width: int, title: str, subtitle: str, kind: str) -> Element:
        return tag(
            "g",
            tag("title", title),
            tag("rect", x=left, y=0, width=width, height=self._height, rx=8),
            tag("text", _fit(title, width - 4), x=left + width // 2, y=21, class_="title"),
            tag("text", _fit(subtitle, width), x=left + width // 2, y=38, class_="subtitle"),
            class_=f"lane {kind}",
        )

    def _lane_columns(self) -> Iterator[Element]:
        for at, lane in enumerate(self._lanes.lanes):
            yield self._column(_lane_left(at), LANE, *self._lanes.title(at), "unit" if lane.unit else "role")

    def _barrier_columns(self) -> Iterator[Element]:
        for at, (name, phases) in enumerate(self._lanes.barriers().items()):
            left = _lane_left(len(self._lanes.lanes)) + at * (BARRIER_LANE + BARRIER_GAP)
            yield self._column(left, BARRIER_LANE, name, "barrier", "barrier")
            for phase in phases:
                cards = [self._cards[number] for number in phase.steps]
                top, height = cards[0].top, cards[-1].bottom - cards[0].top
                caption = "" if phase.number is None else "still fresh" if phase.number < 0 else f"phase {phase.number}"
                yield tag(
                    "g",
                    tag("rect", x=left + 10, y=top, width=BARRIER_LANE - 20, height=height, rx=8),
                    tag("text", caption, x=left + BARRIER_LANE // 2, y=top + 17),
                    *(tag("path", d=f"M{c.right},{c.bottom - 12} H{left + BARRIER_LANE // 2}") for c in cards),
                    *(tag("circle", cx=left + BARRIER_LANE // 2, cy=c.bottom - 12, r=4) for c in cards),
                    class_="phase",
                )

    def _arrows(self) -> Iterator[Element]:
        for at, earlier, later in self._lanes.program_order():
            x = _lane_left(at) + LANE // 2
            yield _arrow(f"M{x},{self._cards[earlier].bottom} V{self._cards[later].top}", "program")
        if missing := self._lanes.missing_edge():
            source, target = self._cards[missing[0]], self._cards[missing[1]]
            path, rightwards = self._route(source, target, -14)
            yield _arrow(path, "missing")
            x, side = (source.right + 10, "start") if rightwards else (source.left - 10, "end")
            y = source.middle + (-21 if target.top > source.top else 2)  # on the side that the arrow does not turn to
            yield tag("text", missing[2], x=x, y=y, text_anchor=side, class_="gap")
        for earlier, later in self._lanes.synchronization():
            yield _arrow(self._route(self._cards[earlier], self._cards[later], 0)[0], "sync")

    def _route(self, source: Card, target: Card, shift: int) -> tuple[str, bool]:
        """The path, and whether it leaves to the right."""
        if target.left > source.right:
            start, end, side = source.right, target.left, -1
        elif target.right < source.left:
            start, end, side = source.left, target.right, 1
        else:
            start, end, side = source.right, target.right, 1
        edge = max(start, end) if start == source.right and side == 1 else end
        x = edge + side * (20 + 9 * (self._gutter_use[edge] % 4))
        self._gutter_use[edge] += 1
        return f"M{start},{source.middle + shift} H{x} V{target.middle + shift} H{end}", start == source.right

    def _step_cards(self) -> Iterator[Element]:
        for number, (card, words) in enumerate(zip(self._cards, self._words, strict=True)):
            x, y, width = card.left + PADDING, card.top + PADDING + 10, card.right - card.left
            step = self._lanes.finding.schedule[number]
            who = Lane.of(step).unit or threads_phrase(step.threads)
            heading = _fit(f"{number + 1}. {who}", width - PADDING)
            yield tag(
                "a",
                tag("title", str(words)),
                tag("rect", x=card.left, y=card.top, width=width, height=card.bottom - card.top, rx=6),
                tag("text", heading, x=x, y=y, class_="who"),
                *(tag("text", line, x=x, y=y + LINE * row) for row, line in enumerate(card.lines, 1)),
                tag(
                    "text",
                    _fit_tail(words.where, width - PADDING),
                    x=x,
                    y=y + LINE * (len(card.lines) + 1),
                    class_="where",
                ),
                href=f"#{self._anchor}-step{number + 1}",
                class_="card faulty" if number in self._lanes.faulty else "card",
            )


def _fit_tail(text: str, width: float) -> str:
    """Keeps the end, which holds the line number."""
    return _fit(text[::-1], width)[::-1]


def _arrow(path: str, kind: str) -> Element:
    return tag("path", d=path, class_=f"arrow {kind}", marker_end=f"url(#head-{kind})")
