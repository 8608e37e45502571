"""The rule behind each kind of finding, with a wrong and a right kernel."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from textwrap import indent, wrap
from typing import Literal

from fenceproof.report.terminal import Page

Variant = Literal["wrong", "right"]
WIDTH = 100
_SIGNS = {"wrong": "-", "right": "+"}
_KERNEL = """\
.version 8.6
.target sm_90a
.address_size 64

.visible .entry {variant}(.param .u64 buffer) .reqntid {threads}, 1, 1
{{
    .shared .align 128 .b8 tile[256];
    .shared .align 8 .b64 full;
    .reg .pred p, first;
    .reg .b32 t, a, x;
    .reg .f32 f<4>;
    .reg .b64 g, b;
    ld.param.u64 g, [buffer];
    cvta.to.global.u64 g, g;
    mov.u32 t, %tid.x;
    setp.eq.u32 first, t, 0;

{body}
    ret;
}}
"""


@dataclass(frozen=True, slots=True)
class Lesson:
    summary: str
    rule: str
    remedy: str
    wrong: str = ""
    right: str = ""
    threads: int = 0
    example: str = ""

    def lines(self, variant: Variant) -> list[tuple[bool, str]]:
        """The variant's instructions, each with whether the other variant lacks it."""
        return [(line[0] != " ", line[2:]) for line in self.example.splitlines() if line[0] in (" ", _SIGNS[variant])]

    def kernel(self, variant: Variant) -> str:
        body = indent("\n".join(text for _, text in self.lines(variant)), "    ")
        return _KERNEL.format(variant=variant, threads=self.threads, body=body)


@cache
def lessons() -> dict[str, Lesson]:
    table = tomllib.loads(files(__package__).joinpath("kinds.toml").read_text(encoding="utf-8"))
    return {kind: Lesson(**entry) for kind, entry in table.items()}


def render_overview(*, color: bool = False) -> str:
    page = Page(color)
    for kind, lesson in lessons().items():
        page.line((f"{kind:<18}", "bold"), lesson.summary)
    return page.text()


def render_lesson(kind: str, *, color: bool = False) -> str:
    lesson, page = lessons()[kind], Page(color)
    page.line((f"{kind}: {lesson.summary}", "bold"))
    _paragraph(page, lesson.rule)
    if lesson.example:
        _example(page, lesson, "wrong")
        _example(page, lesson, "right")
    _paragraph(page, lesson.remedy)
    if lesson.example:
        block = "one thread" if lesson.threads == 1 else f"{lesson.threads} threads"
        _paragraph(
            page,
            f"The examples run {block}. `t` is the thread's index, `first` holds in thread 0, `tile` is 256 bytes of "
            "shared memory, `full` is an mbarrier and `g` points to global memory. To try one:",
            "dim",
        )
        page.line(f"    fenceproof explain {kind} --ptx wrong | fenceproof verify -")
    return page.text()


def _example(page: Page, lesson: Lesson, variant: Variant) -> None:
    style, caption = ("error", lesson.wrong) if variant == "wrong" else ("added", lesson.right)
    page.line((variant.capitalize(), style), f": {caption}")
    page.gap()
    for differs, text in lesson.lines(variant):
        page.line((f"  {_SIGNS[variant]} {text}", style) if differs else f"    {text}")
    page.gap()


def _paragraph(page: Page, text: str, style: str = "") -> None:
    page.gap()
    for line in wrap(text, WIDTH, break_on_hyphens=False):
        page.line((line, style))
    page.gap()
