"""Lines for a terminal. All text passes through here, so that none of the user's can steer it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import click

from fenceproof.report.wording import inert, printable

Piece = str | tuple[str, str]  # text, or text and the name of its style
_COLORS = {
    "error": "red", "violated": "red", "warning": "yellow", "unknown": "yellow", "bounded": "yellow",
    "proved": "green", "accepted": "green", "added": "green", "help": "cyan", "note": "cyan", "margin": "blue",
}  # fmt: skip


class Page:
    def __init__(self, color: bool = False) -> None:
        self._color = color
        self._lines: list[str] = []

    def line(self, *pieces: Piece) -> None:
        self._lines.append(inert("".join(map(self._paint, pieces)).rstrip()))

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def text(self) -> str:
        return "\n".join(self._lines).rstrip("\n") + "\n"

    def _paint(self, piece: Piece) -> str:
        text, style = (piece, "") if isinstance(piece, str) else piece
        text = printable(text)
        if not (self._color and style and text.strip()):
            return text
        return click.style(text, dim=True) if style == "dim" else click.style(text, fg=_COLORS.get(style), bold=True)


def aligned(rows: Sequence[Sequence[str]], widest: int = 72) -> Iterator[list[str]]:
    """Pads cells into columns and drops the empty ones. A cell beyond `widest` pushes only its own row."""
    widths = [
        max((len(cell) for cell in column if len(cell) <= widest), default=1) for column in zip(*rows, strict=True)
    ]
    for row in rows:
        yield [cell.ljust(width) + "   " for cell, width in zip(row, widths, strict=True) if width]
